"""A head as an expression, which can be evaluated for any chunk of the tokens.

Each term stands for a matrix with one row per token.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx


@dataclass(frozen=True, eq=False)
class Term:
    inputs: tuple["Term", ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Operand(Term):
    array: mx.array


@dataclass(frozen=True, eq=False)
class PerToken(Operand):
    """An array with the tokens along its first axis, such as the hidden states."""


@dataclass(frozen=True, eq=False)
class Shared(Operand):
    """An array that every token uses whole, such as a weight."""

    number: float | None = None  # Its value, if it is a constant scalar.


@dataclass(frozen=True, eq=False)
class Product(Term):
    """A matmul. Its inputs are the hidden states, and then these `Shared` arrays:

    a weight of shape (width, D), the scales and offsets of a quantized one, and perhaps a bias.
    """

    width: int
    dtype: mx.Dtype
    has_bias: bool = False
    quantization: dict[str, Any] | None = None  # Keywords of `mx.quantized_matmul`.


@dataclass(frozen=True, eq=False)
class Step(Term):
    """Any other op that treats each row by itself. Its result is broadcast to the chunk's rows."""

    name: str
    function: Callable[..., mx.array]
    width: int
    dtype: mx.Dtype
    settings: Hashable = None  # What tells two steps of one name apart.


def walk(terms: Iterable[Term], enters: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """The terms and those under them, once each, and each after its inputs."""
    found: dict[Term, None] = {}
    for term in terms:
        _visit(term, enters, found)
    return list(found)


def _visit(term: Term, enters: Callable[[Term], bool], found: dict[Term, None]) -> None:
    if term not in found:
        for child in term.inputs if enters(term) else ():
            _visit(child, enters, found)
        found[term] = None


def evaluate(terms: list[Term], known: dict[Term, mx.array], rows: int) -> list[mx.array]:
    """`known` has the value of each term that is no step, for `rows` tokens."""
    values = dict(known)
    for term in walk(terms, lambda term: isinstance(term, Step)):
        if isinstance(term, Step):
            result = term.function(*(values[child] for child in term.inputs))
            values[term] = mx.broadcast_to(result, (rows, term.width))
    return [values[term] for term in terms]


def map_operands(term: Term, change: Callable[[Operand], mx.array]) -> Term:
    """The same expression, on other arrays."""
    new: dict[Term, Term] = {}
    for old in walk([term]):
        if isinstance(old, Operand):
            new[old] = replace(old, array=change(old))
        else:
            new[old] = replace(old, inputs=tuple(new[child] for child in old.inputs))
    return new[term]


def set_columns(columns: slice, rows: mx.array, values: mx.array) -> mx.array:
    """A new array, which can take over the memory of `rows`."""
    rows = mx.array(rows)
    rows[:, columns] = values
    return rows
