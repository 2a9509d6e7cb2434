"""Rewrites the graph of a head into the form that runs fastest."""

import math
from collections import Counter
from dataclasses import replace

import mlx.core as mx

from .._arguments.scaling import Scaling
from .columns import narrow
from .nodes import Lookup, Matmul, Node, Operand, RowOp, Shared, is_stop, is_widening, walk


def simplify(roots: list[Node]) -> list[Node]:
    """Moves stops of the gradient to the operands, and biases and choices of classes into matmuls.

    None of that is done where it would need a second copy of a matmul.
    """
    return narrow(_fold_biases(_lower_stops(roots)))


def _lower_stops(roots: list[Node]) -> list[Node]:
    if not any(map(is_stop, nodes := walk(roots))):
        return roots
    live = set(walk(roots, lambda node: not is_stop(node)))
    kept: dict[Node, Node] = {}
    stopped: dict[Node, Node] = {}
    for node in nodes:
        if is_stop(node):
            kept[node] = stopped[node] = stopped[node.inputs[0]]
        elif isinstance(node, Operand):
            kept[node], stopped[node] = node, replace(node, array=mx.stop_gradient(node.array))
        elif isinstance(node, Matmul | Lookup | RowOp) and node in live:
            kept[node] = own = replace(node, inputs=tuple(kept[x] for x in node.inputs))
            stopped[node] = RowOp(
                "StopGradient", mx.stop_gradient, node.width, node.dtype, None, True, inputs=(own,)
            )
        else:
            stopped[node] = replace(node, inputs=tuple(stopped[x] for x in node.inputs))
    return [kept[root] for root in roots]


def _fold_biases(roots: list[Node]) -> list[Node]:
    nodes = walk(roots)
    uses = Counter([*roots, *(child for node in nodes for child in node.inputs)])
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = replace(node, inputs=tuple(new[child] for child in node.inputs))
        if isinstance(node, RowOp) and node.name == "Add":
            for matmul, other in (node.inputs, node.inputs[::-1]):
                if uses[matmul] == 1 and (biased := _with_bias(new[matmul], new[other])):
                    new[node] = biased
    return [new[root] for root in roots]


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
