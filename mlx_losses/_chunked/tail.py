"""Row-wise ops on a chunk of the tokens, which MLX differentiates.

Those after a head's matmuls are its tail, with the loss. Any before a matmul run in the same way.
"""

from collections.abc import Callable
from typing import TypeAlias

import mlx.core as mx

from .. import _core
from .._lazy.nodes import (
    Lookup,
    Matmul,
    Node,
    Operand,
    PerToken,
    RowOp,
    evaluate,
    passes_gradients,
    walk,
)
from . import footprint

Arrays: TypeAlias = list[mx.array]
Values: TypeAlias = dict[Node, mx.array]
Cotangents: TypeAlias = dict[int, mx.array]  # By the number of their result.

# Maps some rows of a loss's operands to its results, each of which has the rows as its first axis.
RowLoss: TypeAlias = Callable[..., Arrays]


class Tail:
    def __init__(self, row_loss: RowLoss | None, roots: list[Node], stream: mx.Stream) -> None:
        self._row_loss, self._roots, self._stream = row_loss, roots, stream
        nodes = walk(roots, lambda node: isinstance(node, RowOp))
        self.inputs = [node for node in nodes if not isinstance(node, RowOp)]
        self.has_row_ops = len(self.inputs) < len(nodes)

    def forward(self, known: Values, chunk: slice) -> Arrays:
        values = evaluate(self._roots, known, chunk.stop - chunk.start)
        if self._row_loss:
            return self._row_loss(*values)
        # New nodes, since MLX gives no cotangent to a result that is a stop of the gradient.
        return [_core.after(x, [], False, self._stream) for x in values]

    def differentiated(self, cotangents: Cotangents) -> set[Node]:
        """Finds the nodes that these cotangents reach."""
        roots = self._roots if self._row_loss else [self._roots[i] for i in cotangents]
        return set(walk(roots, passes_gradients))

    def backward(
        self, known: Values, chunk: slice, cotangents: Cotangents, needing_grad: set[Node]
    ) -> tuple[Arrays, Values]:
        """Has MLX differentiate the tail. Returns its results, and the gradients of its inputs."""

        def tail(arrays: Arrays) -> Arrays:
            results = self.forward(dict(zip(self.inputs, arrays, strict=True)), chunk)
            return [x if i in cotangents else mx.stop_gradient(x) for i, x in enumerate(results)]

        wanted = {node: i for i, node in enumerate(self.inputs) if node in needing_grad}
        results, gradients = _core.nested_vjp(
            tail,
            [known[node] for node in self.inputs],
            list(wanted.values()),
            [cotangent[chunk] for cotangent in cotangents.values()],
            self._stream,
        )
        return results, dict(zip(wanted, gradients, strict=True))

    def row_bytes(self, cotangents: Cotangents, needing_grad: set[Node]) -> int:
        """Returns the memory of one row, inputs included. Without cotangents, it runs forward."""
        chunk = slice(0, footprint.ROWS)
        known = {node: _stand_in(node) for node in self.inputs}
        if not cotangents:
            return footprint.bytes_per_row(self.forward(known, chunk))
        ones = {i: mx.ones((chunk.stop, *x.shape[1:]), x.dtype) for i, x in cotangents.items()}
        results, gradients = self.backward(known, chunk, ones, needing_grad)
        return footprint.bytes_per_row([*results, *gradients.values()])


def _stand_in(node: Node) -> mx.array:
    """Makes an array like a chunk of this node, for a graph that is only measured."""
    if isinstance(node, Matmul | Lookup):
        return mx.ones((footprint.ROWS, node.width), node.dtype)
    assert isinstance(node, Operand)
    shape, dtype = node.array.shape, node.array.dtype
    return mx.ones((footprint.ROWS, *shape[1:]) if isinstance(node, PerToken) else shape, dtype)
