"""A head as a graph of nodes, which can be evaluated for any chunk of the tokens.

Each node but a `Shared` one stands for a matrix with one row per token.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import mlx.core as mx


@dataclass(frozen=True, eq=False)
class Node:
    inputs: tuple["Node", ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Operand(Node):
    array: mx.array


@dataclass(frozen=True, eq=False)
class PerToken(Operand):
    """An array with the tokens along its first axis, such as the hidden states."""


@dataclass(frozen=True, eq=False)
class Shared(Operand):
    """An array that every token uses whole, such as a weight."""

    number: float | None = None  # Its value, if it is a constant scalar.


@dataclass(frozen=True, eq=False)
class Matmul(Node):
    """Computes `hidden @ weight.T + bias`.

    Its inputs are the hidden states, a weight of shape (width, D), the scales and offsets of a
    quantized weight, and perhaps a bias.
    """

    width: int
    dtype: mx.Dtype
    has_bias: bool = False
    quantization: dict[str, Any] | None = None  # Keywords of `mx.quantized_matmul`.

    @property
    def hidden(self) -> Node:
        return self.inputs[0]

    @property
    def operands(self) -> tuple[Shared, ...]:
        return cast(tuple[Shared, ...], self.inputs[1:])

    @property
    def weight(self) -> Shared:
        return self.operands[0]

    @property
    def quantization_arrays(self) -> tuple[Shared, ...]:
        return self.operands[1 : len(self.operands) - self.has_bias]

    @property
    def bias(self) -> Shared | None:
        return self.operands[-1] if self.has_bias else None

    @property
    def hidden_size(self) -> int:
        packed = self.weight.array.shape[1]
        return packed * 32 // int(self.quantization["bits"]) if self.quantization else packed


@dataclass(frozen=True, eq=False)
class RowOp(Node):
    """Any other op that treats each row by itself. Its result is broadcast to the chunk's rows."""

    name: str
    function: Callable[..., mx.array]
    width: int
    dtype: mx.Dtype
    settings: Hashable = None  # What tells two ops of one name apart.


def is_stop(node: Node) -> bool:
    return isinstance(node, RowOp) and node.name == "StopGradient"


def walk(nodes: Iterable[Node], enters: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Lists the nodes and those under them, once each, and each after its inputs."""
    found: dict[Node, None] = {}
    for node in nodes:
        _visit(node, enters, found)
    return list(found)


def _visit(node: Node, enters: Callable[[Node], bool], found: dict[Node, None]) -> None:
    if node not in found:
        for child in node.inputs if enters(node) else ():
            _visit(child, enters, found)
        found[node] = None


def evaluate(nodes: list[Node], known: dict[Node, mx.array], rows: int) -> list[mx.array]:
    """Evaluates the row-wise ops for `rows` tokens, from the `known` values of the other nodes."""
    values = dict(known)
    for node in walk(nodes, lambda node: isinstance(node, RowOp)):
        if isinstance(node, RowOp):
            result = node.function(*(values[child] for child in node.inputs))
            values[node] = mx.broadcast_to(result, (rows, node.width))
    return [values[node] for node in nodes]


def map_operands(
    node: Node, change: Callable[[Operand], mx.array], new: dict[Node, Node] | None = None
) -> Node:
    """Returns the same graph, with each operand's array replaced by `change(operand)`.

    `new` has the nodes that this change has already made, by their originals, and gets the others.
    """
    new = {} if new is None else new
    for old in walk([node], lambda part: part not in new):
        if old in new:
            continue
        if isinstance(old, Operand):
            new[old] = replace(old, array=change(old))
        else:
            new[old] = replace(old, inputs=tuple(new[child] for child in old.inputs))
    return new[node]


def set_columns(columns: slice, rows: mx.array, values: mx.array) -> mx.array:
    """Returns `rows` with these columns replaced. The result can reuse the memory of `rows`."""
    rows = mx.array(rows)
    rows[:, columns] = values
    return rows
