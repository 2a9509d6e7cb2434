"""Keeps a term from the rows that only other terms of its pass need, where it may give NaN."""

from dataclasses import replace

import mlx.core as mx

from .. import _core
from .._lazy.nodes import (
    Columns,
    Node,
    PerToken,
    RowOp,
    Shared,
    dtype_of,
    is_inexact,
    walk,
    width_of,
)


class Shield:
    def __init__(self, counted: mx.array) -> None:
        self._counted = PerToken(counted[:, None])
        self._new: dict[Node, Node] = {}

    def over(self, root: Node) -> Node:
        """Returns `root`, with zeros and no gradient in the rows that do not count."""
        if not is_inexact(root):
            return root
        for node in walk([root], _is_of_formula):
            if node not in self._new:
                self._new[node] = self._shielded(node)
        inputs = self._counted, self._new[root]
        return RowOp("Select", _only, width_of(root), dtype_of(root), inputs=inputs)

    def _shielded(self, node: Node) -> Node:
        if _is_of_formula(node):
            return replace(node, inputs=tuple(self._new[x] for x in node.inputs))
        is_number = any(isinstance(x, Shared) and x.number is not None for x in node.inputs)
        if isinstance(node, Shared) or is_number or not is_inexact(node):
            return node
        return RowOp("Gate", _gate, width_of(node), dtype_of(node), inputs=(node, self._counted))


def _is_of_formula(node: Node) -> bool:
    """Says whether a node is more than an operand, a matmul, or some classes of one."""
    is_operand = isinstance(node, Columns) or all(isinstance(x, Shared) for x in node.inputs)
    return isinstance(node, RowOp) and not is_operand


def _only(counted: mx.array, x: mx.array) -> mx.array:
    return mx.where(counted, x, 0)


def _gate(x: mx.array, is_open: mx.array) -> mx.array:
    return _core.gate(x, is_open, mx.default_stream(mx.default_device()))
