"""Builds the nodes of a head, and rewrites them into the forms that run fastest."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import mlx.core as mx

from .. import _core
from .._arguments.scaling import Scaling
from .nodes import Matmul, Node, Operand, PerToken, RowOp, Shared, is_stop, map_operands, walk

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
    return RowOp(
        "Gather", lambda table, i: take_rows(table, i[:, 0]), shape[-1], x.dtype, inputs=inputs
    )


def take_rows(x: mx.array, indices: mx.array) -> mx.array:
    """Returns `x[indices]`. That form is the faster one, but its gradient has no jvp."""
    if not _core.is_traced(x) or x.size == 0:
        return x[indices]
    return mx.take_along_axis(x, indices.reshape(-1, *[1] * (x.ndim - 1)), 0)


def widen(node: Node, function: Callable[..., mx.array], shape: Shape, dtype: mx.Dtype) -> Node:
    if isinstance(node, PerToken) and node.array.shape[-1] == shape[-1]:
        return node
    return RowOp("Broadcast", function, shape[-1], dtype, inputs=(node,))


def simplify(root: Node) -> Node:
    """Moves stops of the gradient to the operands, and biases into their matmuls.

    Neither is done where that would need a second copy of a matmul.
    """
    return _fold_biases(_lower_stops(root))


def _lower_stops(root: Node) -> Node:
    live = set(walk([root], lambda node: not is_stop(node)))
    kept: dict[Node, Node] = {}
    stopped: dict[Node, Node] = {}
    for node in walk([root]):
        if is_stop(node):
            kept[node] = stopped[node] = stopped[node.inputs[0]]
        elif isinstance(node, Operand):
            kept[node], stopped[node] = node, replace(node, array=mx.stop_gradient(node.array))
        elif isinstance(node, Matmul | RowOp) and node in live:
            kept[node] = own = replace(node, inputs=tuple(kept[x] for x in node.inputs))
            stopped[node] = RowOp(
                "StopGradient", mx.stop_gradient, node.width, node.dtype, inputs=(own,)
            )
        else:
            stopped[node] = replace(node, inputs=tuple(stopped[x] for x in node.inputs))
    return kept[root]


def _fold_biases(root: Node) -> Node:
    nodes = walk([root])
    uses = Counter(child for node in nodes for child in node.inputs)
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = replace(node, inputs=tuple(new[child] for child in node.inputs))
        if isinstance(node, RowOp) and node.name == "Add":
            for matmul, other in (node.inputs, node.inputs[::-1]):
                if uses[matmul] == 1 and (biased := _with_bias(new[matmul], new[other])):
                    new[node] = biased
    return new[root]


def _with_bias(matmul: Node, other: Node) -> Matmul | None:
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
    nodes: list[Node],
    like: Sequence[mx.array],
    move: Callable[..., Any],
    moved: dict[Node, Node] | None = None,
) -> Node | None:
    """Applies `move`, which reorders or joins tokens, to the per-token operands of `nodes`.

    `like` has each node's shape. `moved` keeps the nodes that this move has made, so that none
    is made twice. Returns None unless the nodes are all the same head.
    """
    walks = [walk([node]) for node in nodes]
    outline = _outline(walks[0])
    if any(_outline(other) != outline for other in walks[1:]):
        return None
    counterparts = {parts[0]: parts for parts in zip(*walks, strict=True)}

    def change(operand: Operand) -> mx.array:
        if isinstance(operand, Shared):
            return operand.array
        arrays = [part.array for part in counterparts[operand] if isinstance(part, Operand)]
        pairs = zip(arrays, like, strict=True)
        return as_rows(move(*(a.reshape(*x.shape[:-1], a.shape[-1]) for a, x in pairs)))

    return map_operands(nodes[0], change, moved)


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

    places = {node: place for place, node in enumerate(parts)}
    return [(*facts(node), [places[child] for child in node.inputs]) for node in parts]


def has_softmax(root: Node) -> bool:
    """Says whether a head holds a softmax or a log-softmax, be it MLX's or written out."""

    def normalizes(node: RowOp) -> bool:
        source = node.inputs[0]
        sums_exps = node.name == "Sum" and isinstance(source, RowOp) and source.name.endswith("Exp")
        return sums_exps or node.name in ("Softmax", "LogSumExp")

    in_head: set[Node] = set()  # A class prior may have a softmax of its own.
    for node in walk([root]):
        if isinstance(node, Matmul) or in_head.intersection(node.inputs):
            in_head.add(node)
    return any(isinstance(node, RowOp) and normalizes(node) for node in in_head)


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
