"""Reads a head out of logits that have not been evaluated.

MLX is lazy, so such logits are a record of the ops that will make them. The reader walks back
through those ops to each matmul. Ops that only move tokens are applied to the hidden states
instead, and ops that treat each row by itself become `RowOp` nodes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import mlx.core as mx

from .. import _core
from .._arguments.call import is_float
from .nodes import Matmul, Node, PerToken, RowOp, Shared, set_columns, walk
from .rewrite import (
    Shape,
    as_rows,
    broadcast,
    count_rows,
    is_widening,
    move_tokens,
    simplify,
    widen,
)

_MATMULS = {"Matmul", "AddMM", "QuantizedMatmul"}
_REDUCTIONS: dict[str, Callable[..., mx.array]] = {"Sum": mx.sum, "Max": mx.max, "Min": mx.min}
# Well within Python's limit on recursion.
_MOST_DEPTH = 64


class NoHead(Exception):
    """Says why no head can be read."""


def read_head(logits: mx.array) -> Node:
    """Returns a graph of the logits with at least one `Matmul` in it, or raises `NoHead`."""
    if _core.is_shapeless():
        raise NoHead("mx.compile(shapeless=True) hides the number of tokens")
    if (op := _core.op_of(logits)) is None:
        raise NoHead("they have been evaluated, or are an argument of a transformed function")
    with mx.stream(op.stream):
        reader = _Reader(logits.shape[-1], [])
        node = reader.read(logits, 0)
        if not any(isinstance(part, Matmul) for part in walk([node])):
            raise _in_the_way(max(reader.operands, key=lambda x: x.size, default=logits))
        # What seemed an operand, such as each row's maximum, may itself need the whole logits.
        careful = _Reader(logits.shape[-1], reader.matmuls)
        if any(x in careful.of_head for x in reader.operands):
            node = careful.read(logits, 0)
        return simplify(node)


class _Reader:
    """Turns MLX's arrays into nodes.

    No operand may depend on the matmuls in `head`, since those would then be evaluated whole.
    """

    def __init__(self, classes: int, head: list[mx.array]) -> None:
        self._classes = classes
        # The search stays out of the model, as what the hidden states need runs whole in any case.
        self.of_head = _core.Dependents(head, [_unshaped(_core.inputs_of(x)[0]) for x in head])
        self._nodes: dict[int, Node] = {}
        self._moved: dict[Hashable, dict[Node, Node]] = defaultdict(dict)  # By the move.
        self.matmuls: list[mx.array] = []
        self.operands: list[mx.array] = []  # But for those of a matmul.

    def read(self, x: mx.array, depth: int) -> Node:
        if depth > _MOST_DEPTH:
            raise NoHead(f"over {_MOST_DEPTH} ops follow the matmul")
        if (key := _core.identity(x)) not in self._nodes:
            self._nodes[key] = self._read_op(x, depth + 1) or self._operand(x, x.shape)
        return self._nodes[key]

    def _read_op(self, x: mx.array, depth: int) -> Node | None:
        op = _core.op_of(x)
        # For an argument that has not been evaluated, a transform differentiates a copy. Reading
        # past that would lose the gradient.
        if op is None or op.may_be_argument or x.ndim == 0 or x.size == 0:
            return None
        if x.shape[-1] == 1 < self._classes and x not in self.of_head:
            return None
        node = None if _core.has_siblings(x) else self._read_known_op(x, op, depth)
        is_like_logits = is_float(x) and x.shape[-1] >= self._classes and count_rows(x) > 1
        if node is None and is_like_logits and op.name != "Load":
            raise _in_the_way(x)
        return node

    def _read_known_op(self, x: mx.array, op: _core.Op, depth: int) -> Node | None:
        if _core.broadcasts_constant(x):
            return _constant(cast(float, _core.inputs_of(x)[0].item()), x)
        name, inputs = op.name, _core.inputs_of(x)
        if name in _MATMULS:
            return self._matmul(x, op, inputs, depth)
        if name == "Broadcast":
            return self._broadcast(inputs[0], x.shape, depth)
        if op.is_compiled:
            # The kernel of these fused ops expects a scalar to stay one.
            nodes = [self._broadcast(a, x.shape, depth) for a in inputs]
            nodes = [t.inputs[0] if a.ndim == 0 else t for a, t in zip(inputs, nodes, strict=True)]
            return _row_op(x, name, partial(_apply, op, x.shape[-1]), nodes, op.identity)
        if op.is_row_wise:
            nodes = [self.read(a, depth) for a in inputs]
            return _row_op(x, name, partial(_apply, op, x.shape[-1]), nodes)
        if name == "StopGradient":
            return _row_op(x, name, mx.stop_gradient, [self.read(inputs[0], depth)])
        if not inputs or inputs[0].ndim == 0:
            return None
        if name in _REDUCTIONS and x.shape == (*inputs[0].shape[:-1], 1):
            reduce = partial(_REDUCTIONS[name], axis=-1, keepdims=True)
            return _row_op(x, name, reduce, [self.read(inputs[0], depth)])
        return self._rearrangement(x, op, inputs, depth)

    def _rearrangement(
        self, x: mx.array, op: _core.Op, inputs: list[mx.array], depth: int
    ) -> Node | None:
        name, settings, source = op.name, op.settings(), inputs[0]
        last = source.ndim - 1

        def moved(move: Callable[[mx.array], mx.array], *how: object) -> Node | None:
            made = self._moved[name, source.shape[:-1], repr(how)]
            return move_tokens([self.read(source, depth)], [source], move, made)

        if op.is_reshape and source.shape[-1] == x.shape[-1]:
            return self.read(source, depth)
        if name == "Transpose" and settings["axes"][-1] == last:
            return moved(lambda a: a.transpose(settings["axes"]), settings)
        if name == "Gather" and _gathers_tokens(source.shape, **settings):
            order = [*settings["axes"], *(a for a in range(last + 1) if a not in settings["axes"])]
            indices = tuple(map(mx.stop_gradient, inputs[1:]))
            return moved(
                lambda a: a.transpose(order)[indices], order, *map(_core.identity, inputs[1:])
            )
        if name == "Slice":
            *tokens, classes = _slices(x.shape, **settings)
            keeps_tokens = all(
                range(n)[cut] == range(n) for n, cut in zip(source.shape, tokens, strict=False)
            )
            node = (
                self.read(source, depth)
                if keeps_tokens
                else moved(lambda a: a[tuple(tokens)], tokens)
            )
            if node is None or range(source.shape[-1])[classes] == range(source.shape[-1]):
                return node
            return _row_op(x, name, lambda rows: rows[:, classes], [node], repr(classes))
        if name == "SliceUpdate" and inputs[1].shape[:-1] == x.shape[:-1]:
            *tokens, classes = _slices(inputs[1].shape, **settings)
            if all(cut.step > 0 for cut in tokens):
                nodes = [self.read(a, depth) for a in inputs]
                return _row_op(x, name, partial(set_columns, classes), nodes, repr(classes))
        if name == "Concatenate":
            inputs = [a for a in inputs if a.size]
            nodes = [self.read(a, depth) for a in inputs]
            if settings["axis"] == last:
                return _row_op(x, name, lambda *parts: mx.concatenate([*parts], 1), nodes)
            return move_tokens(nodes, inputs, lambda *a: mx.concatenate([*a], settings["axis"]))
        return None

    def _broadcast(self, x: mx.array, shape: Shape, depth: int) -> Node:
        if x.ndim == 0 or count_rows(x) != math.prod(shape[:-1]):
            return self._operand(x, shape)
        if count_rows(x) == 1 and x not in self.of_head and x.shape != shape:
            return self._operand(x, shape)
        node = self.read(x, depth)
        return node if x.shape[-1] == shape[-1] else widen(node, lambda a: a, shape, x.dtype)

    def _operand(self, x: mx.array, shape: Shape) -> Node:
        if x in self.of_head:
            raise _in_the_way(x)
        self.operands.append(x)
        return broadcast(x, shape)

    def _matmul(self, x: mx.array, op: _core.Op, inputs: list[mx.array], depth: int) -> Node | None:
        if inputs[0].size == 0 and op.name == "Matmul":  # As in an adapter of rank 0.
            return _constant(0.0, x)
        if (matmul := _matmul_node(x, op, inputs)) is None:
            return None
        self.matmuls.append(x)
        matmul = replace(matmul, inputs=(_hidden(inputs[0]), *matmul.inputs))
        if op.name != "AddMM":
            return matmul
        node, (alpha, beta) = self.read(inputs[2], depth), op.settings().values()
        if alpha == beta == 1:
            return _row_op(x, "Add", mx.add, [matmul, node])
        return _row_op(x, op.name, lambda p, c: alpha * p + beta * c, [matmul, node], (alpha, beta))


def _constant(number: float, like: mx.array) -> Node:
    """Copies a constant. If a node held the original, later reads would not see it as constant."""
    return widen(Shared(mx.array(number, like.dtype), number), lambda a: a, like.shape, like.dtype)


def _matmul_node(x: mx.array, op: _core.Op, inputs: list[mx.array]) -> Matmul | None:
    """Reads a matmul with one weight for all tokens. The caller adds its hidden states."""
    settings = op.settings()
    if inputs[1].ndim != 2 or not is_float(x) or not settings.pop("transpose", True):
        return None
    if op.name == "QuantizedMatmul":
        weights = tuple(map(Shared, inputs[1:]))
        return Matmul(x.shape[-1], x.dtype, quantization=settings, inputs=weights)
    # Undo what was done to the weight, since a tile of it is cheaper to convert than all of it.
    weight, is_transposed = inputs[1], False
    while (last := _core.op_of(weight)) and last.name in ("AsType", "Transpose"):
        source = _core.inputs_of(weight)[0]
        if last.name == "AsType" and not is_widening(source.dtype, weight.dtype):
            break
        weight, is_transposed = source, is_transposed != (last.settings().get("axes") == [1, 0])
    return Matmul(x.shape[-1], x.dtype, inputs=(Shared(weight if is_transposed else weight.T),))


def _hidden(x: mx.array) -> Node:
    """Reads a matmul's left side. If that is a matmul too, as in LoRA, it belongs to the head."""
    op = _core.op_of(inner := _unshaped(x))
    if op and op.name == "Matmul" and inner.shape[-1] == x.shape[-1] > 0:
        inputs = _core.inputs_of(inner)
        if matmul := _matmul_node(inner, op, inputs):
            return replace(matmul, inputs=(PerToken(as_rows(inputs[0])), *matmul.inputs))
    return PerToken(as_rows(x))


def _unshaped(x: mx.array) -> mx.array:
    while (op := _core.op_of(x)) and op.is_reshape:
        x = _core.inputs_of(x)[0]
    return x


def _row_op(
    x: mx.array, name: str, function: Callable[..., mx.array], nodes: list[Node], key: Any = None
) -> RowOp:
    return RowOp(name, function, x.shape[-1], x.dtype, key, inputs=tuple(nodes))


def _apply(op: _core.Op, width: int, *inputs: mx.array) -> mx.array:
    result = op.apply(inputs, (max(len(a) if a.ndim else 1 for a in inputs), width))
    return _core.mappable(result) if op.is_compiled else result


def _gathers_tokens(shape: Shape, axes: list[int], sizes: list[int]) -> bool:
    whole = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return len(shape) - 1 not in axes and sizes == whole


def _slices(shape: Shape, start: list[int], step: list[int]) -> list[slice]:
    """Rebuilds slices from their result's shape, as MLX's own stops need not fit the steps."""
    # MLX 0.32.2 gives a wrong gradient for a strided slice of one element.
    step = [gap if count > 1 else 1 for count, gap in zip(shape, step, strict=True)]
    stops = [first + count * gap for first, count, gap in zip(start, shape, step, strict=True)]
    return list(map(slice, start, [None if stop < 0 else stop for stop in stops], step))


def _in_the_way(x: mx.array) -> NoHead:
    op = _core.op_of(x)
    if op is None or op.may_be_argument:
        return NoHead("they come from no matmul, but from an evaluated array or an argument")
    return NoHead(f"the op {op.name}, with a result of shape {x.shape}, is in the way")
