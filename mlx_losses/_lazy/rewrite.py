"""Builds the nodes of a head, and rewrites them into the forms that run fastest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import mlx.core as mx

from .. import _core
from .._arguments.scaling import Scaling
from .nodes import Matmul, Node, Operand, PerToken, RowOp, Shared, map_operands, walk

Shape: TypeAlias = tuple[int, ...]


def count_rows(x: mx.array) -> int:
    return math.prod(x.shape[:-1])


def as_rows(x: mx.array) -> mx.array:
    return x.reshape(count_rows(x), x.shape[-1])


def broadcast(x: mx.array, shape: Shape) -> Node:
    """Makes `x` an operand, with the rows that it has when it is broadcast to `shape`."""
    tokens, width = shape[:-1], x.shape[-1] if x.ndim else 1
    if count_rows(x) == 1:
        return widen(Shared(x), lambda row: row.reshape(1, width), shape, x.dtype)
    if count_rows(x) == math.prod(tokens):
        return widen(PerToken(as_rows(x)), lambda rows: rows, shape, x.dtype)
    # Each token looks its row up, as repeating the rows would take the memory of the logits.
    numbers = mx.broadcast_to(mx.arange(count_rows(x)).reshape(x.shape[:-1]), tokens)
    inputs = Shared(as_rows(x)), PerToken(numbers.reshape(-1, 1))
    return RowOp("Gather", lambda table, i: table[i[:, 0]], shape[-1], x.dtype, inputs=inputs)


def widen(node: Node, function: Callable[..., mx.array], shape: Shape, dtype: mx.Dtype) -> Node:
    if isinstance(node, PerToken) and node.array.shape[-1] == shape[-1]:
        return node
    return RowOp("Broadcast", function, shape[-1], dtype, inputs=(node,))


def with_bias(matmul: Node, other: Node) -> Matmul | None:
    """Folds a sum into one matmul with a bias, if `other` holds one value per class."""
    bias = other.inputs[0] if isinstance(other, RowOp) and other.name == "Broadcast" else None
    if not (isinstance(matmul, Matmul) and isinstance(bias, Shared)):
        return None
    if bias.array.size != matmul.width:
        return None
    inputs, values = list(matmul.inputs), bias.array.reshape(matmul.width)
    if matmul.has_bias and isinstance(own := inputs.pop(), Shared):
        values = own.array + values
    return replace(matmul, has_bias=True, inputs=(*inputs, Shared(values)))


def move_tokens(
    nodes: list[Node], like: Sequence[mx.array], move: Callable[..., Any]
) -> Node | None:
    """Applies `move`, which reorders or joins tokens, to the per-token operands of `nodes`.

    `like` has each node's shape. Returns None unless the nodes are all the same head.
    """
    walks = [walk([node]) for node in nodes]
    if any(_outline(other) != _outline(walks[0]) for other in walks[1:]):
        return None
    counterparts = {parts[0]: parts for parts in zip(*walks, strict=True)}

    def change(operand: Operand) -> mx.array:
        if isinstance(operand, Shared):
            return operand.array
        arrays = [part.array for part in counterparts[operand] if isinstance(part, Operand)]
        pairs = zip(arrays, like, strict=True)
        return as_rows(move(*(a.reshape(*x.shape[:-1], a.shape[-1]) for a, x in pairs)))

    return map_operands(nodes[0], change)


def _outline(parts: list[Node]) -> list[tuple[object, ...]]:
    """Describes the nodes of a walk, leaving out which tokens they hold."""

    def facts(node: Node) -> tuple[object, ...]:
        if isinstance(node, RowOp):
            return node.name, node.settings, node.width, repr(node.dtype)
        if isinstance(node, Matmul):
            return node.has_bias, node.quantization, repr(node.dtype)
        if isinstance(node, Shared):
            return (_core.identity(node.array) if node.number is None else repr(node.number),)
        return (node.array.shape[1], repr(node.array.dtype)) if isinstance(node, PerToken) else ()

    return [(*facts(node), [parts.index(child) for child in node.inputs]) for node in parts]


def split_scaling(node: Node) -> tuple[Node, Scaling]:
    """Takes the constant scale and cap off the end of a head, however a model writes them."""
    node, outer = _split_factor(node)
    if not (isinstance(node, RowOp) and node.name == "Tanh"):
        return node, Scaling(outer)
    node, inner = _split_factor(node.inputs[0])
    return node, Scaling(inner * outer, outer, caps_infinity=True)


def _split_factor(node: Node) -> tuple[Node, float]:
    """Takes constant factors off a node, and casts to float32, in which kernels compute anyway."""
    if not isinstance(node, RowOp):
        return node, 1.0
    first, last = node.inputs[0], node.inputs[-1]
    if node.name == "AsType" and isinstance(first, RowOp | Matmul):
        return _split_factor(first) if is_widening(first.dtype, node.dtype) else (node, 1.0)
    if node.name == "Multiply" and _positive_number(first):
        first, last = last, first
    if node.name in ("Multiply", "Divide") and (number := _positive_number(last)):
        rest, factor = _split_factor(first)
        return rest, factor * number if node.name == "Multiply" else factor / number
    return node, 1.0


def _positive_number(node: Node) -> float | None:
    source = node.inputs[0] if isinstance(node, RowOp) and node.name == "Broadcast" else None
    number = source.number if isinstance(source, Shared) else None
    return number if number is not None and 0 < number < math.inf else None


def is_widening(source: mx.Dtype, result: mx.Dtype) -> bool:
    """Says whether a cast of floats keeps every value, and leaves the type of a loss alone."""
    return source == result or (source in (mx.float16, mx.bfloat16) and result == mx.float32)
