"""Builds the terms of a head, and brings them into the forms that run fastest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import mlx.core as mx

from .. import _core
from .._options import Scaling
from .terms import Operand, PerToken, Product, Shared, Step, Term, map_operands, walk

Shape: TypeAlias = tuple[int, ...]


def count_rows(x: mx.array) -> int:
    return math.prod(x.shape[:-1])


def as_rows(x: mx.array) -> mx.array:
    return x.reshape(count_rows(x), x.shape[-1])


def broadcast(x: mx.array, shape: Shape) -> Term:
    """`x` as an operand, with the rows that it has when it is broadcast to `shape`."""
    tokens, width = shape[:-1], x.shape[-1] if x.ndim else 1
    if count_rows(x) == 1:
        return widen(Shared(x), lambda row: row.reshape(1, width), shape, x.dtype)
    if count_rows(x) == math.prod(tokens):
        return widen(PerToken(as_rows(x)), lambda rows: rows, shape, x.dtype)
    # Each token looks its row up, as repeating the rows would take the memory of the logits.
    numbers = mx.broadcast_to(mx.arange(count_rows(x)).reshape(x.shape[:-1]), tokens)
    inputs = Shared(as_rows(x)), PerToken(numbers.reshape(-1, 1))
    return Step("Gather", lambda table, i: table[i[:, 0]], shape[-1], x.dtype, inputs=inputs)


def widen(term: Term, function: Callable[..., mx.array], shape: Shape, dtype: mx.Dtype) -> Term:
    if isinstance(term, PerToken) and term.array.shape[-1] == shape[-1]:
        return term
    return Step("Broadcast", function, shape[-1], dtype, inputs=(term,))


def with_bias(product: Term, other: Term) -> Product | None:
    """Their sum as one product, if `other` holds one value per class."""
    bias = other.inputs[0] if isinstance(other, Step) and other.name == "Broadcast" else None
    if not (isinstance(product, Product) and isinstance(bias, Shared)):
        return None
    if bias.array.size != product.width:
        return None
    inputs, values = list(product.inputs), bias.array.reshape(product.width)
    if product.has_bias and isinstance(own := inputs.pop(), Shared):
        values = own.array + values
    return replace(product, has_bias=True, inputs=(*inputs, Shared(values)))


def move_tokens(
    terms: list[Term], like: Sequence[mx.array], move: Callable[..., Any]
) -> Term | None:
    """The term for `move(*like)`, which moves or joins tokens, if `terms` are all one head."""
    walks = [walk([term]) for term in terms]
    if any(_outline(other) != _outline(walks[0]) for other in walks[1:]):
        return None
    twins = {parts[0]: parts for parts in zip(*walks, strict=True)}

    def change(operand: Operand) -> mx.array:
        if isinstance(operand, Shared):
            return operand.array
        arrays = [part.array for part in twins[operand] if isinstance(part, Operand)]
        pairs = zip(arrays, like, strict=True)
        return as_rows(move(*(a.reshape(*x.shape[:-1], a.shape[-1]) for a, x in pairs)))

    return map_operands(terms[0], change)


def _outline(parts: list[Term]) -> list[tuple[object, ...]]:
    """All about the terms of a walk but their tokens."""

    def facts(term: Term) -> tuple[object, ...]:
        if isinstance(term, Step):
            return term.name, term.settings, term.width, repr(term.dtype)
        if isinstance(term, Product):
            return term.has_bias, term.quantization, repr(term.dtype)
        if isinstance(term, Shared):
            return (_core.identity(term.array) if term.number is None else repr(term.number),)
        return (term.array.shape[1], repr(term.array.dtype)) if isinstance(term, PerToken) else ()

    return [(*facts(term), [parts.index(child) for child in term.inputs]) for term in parts]


def split_scaling(term: Term) -> tuple[Term, Scaling]:
    """Takes the constant scale and cap off the end of a head, however a model writes them."""
    term, outer = _split_factor(term)
    if not (isinstance(term, Step) and term.name == "Tanh"):
        return term, Scaling(outer)
    term, inner = _split_factor(term.inputs[0])
    return term, Scaling(inner * outer, outer, caps_infinity=True)


def _split_factor(term: Term) -> tuple[Term, float]:
    """Conversions to float32 go too, since the kernels compute in it."""
    if not isinstance(term, Step):
        return term, 1.0
    first, last = term.inputs[0], term.inputs[-1]
    if term.name == "AsType" and isinstance(first, Step | Product):
        return _split_factor(first) if is_widening(first.dtype, term.dtype) else (term, 1.0)
    if term.name == "Multiply" and _positive_number(first):
        first, last = last, first
    if term.name in ("Multiply", "Divide") and (number := _positive_number(last)):
        rest, factor = _split_factor(first)
        return rest, factor * number if term.name == "Multiply" else factor / number
    return term, 1.0


def _positive_number(term: Term) -> float | None:
    source = term.inputs[0] if isinstance(term, Step) and term.name == "Broadcast" else None
    number = source.number if isinstance(source, Shared) else None
    return number if number is not None and 0 < number < math.inf else None


def is_widening(source: mx.Dtype, result: mx.Dtype) -> bool:
    """Whether a conversion of floats keeps every value, and leaves the type of a loss alone."""
    return source == result or (source in (mx.float16, mx.bfloat16) and result == mx.float32)
