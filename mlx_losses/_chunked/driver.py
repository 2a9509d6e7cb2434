"""Runs a loss over chunks of the tokens, in a forward and in a backward pass.

When MLX asks for the gradients, the cotangent is known. So each chunk's logits give loss and
gradient together, and chunking takes no more matmuls than whole logits would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import mlx.core as mx

from .. import _core
from .._arguments.call import Call, is_differentiable
from .._lazy.nodes import Matmul, Node, Operand, PerToken, RowOp, Shared, evaluate, is_stop, walk
from .loss_scale import LossScale
from .matmul import MatmulRunner
from .plan import Job, Plan, plan_pass, plan_whole
from .selection import Selection
from .sequencer import NoSequencer, Sequencer
from .sums import Sums

Arrays: TypeAlias = list[mx.array]

# Maps some rows of a loss's operands to its results, each of which has one value per row.
RowLoss: TypeAlias = Callable[..., Arrays]


@dataclass(frozen=True)
class _Pass:
    """One pass over the chunks, with its own copies of the operands."""

    plan: Plan
    arrays: dict[Node, mx.array]
    selection: Selection
    sequencer: Sequencer
    matmuls: list[MatmulRunner]


class Driver:
    """Evaluates `roots` for the selected tokens, a chunk at a time, and passes them to a loss."""

    def __init__(
        self,
        call: Call,
        row_loss: RowLoss,
        roots: list[Node],
        selection: Selection,
        chunk_size: int | None,
        steepness: mx.array,
    ) -> None:
        self._call, self._row_loss, self._roots, self._selection = call, row_loss, roots, selection
        self._nodes = walk(roots)
        self._operands = [node for node in self._nodes if isinstance(node, Operand)]
        matmuls = [node for node in self._nodes if isinstance(node, Matmul)]
        on_cpu = call.stream.device.type == mx.cpu
        self._job = Job(matmuls, selection.tokens, selection.size, chunk_size, on_cpu)
        # The tail is what follows the matmuls: the row-wise ops, and the loss.
        tail = walk(roots, lambda node: isinstance(node, RowOp))
        self._tail_inputs = [node for node in tail if not isinstance(node, RowOp)]
        self._has_row_ops = len(self._tail_inputs) < len(tail)
        self._steepness = steepness

    def run(self) -> Arrays:
        """Returns the loss's results, with one value for every token."""
        is_whole = self._call.use_reference or self._selection.size == 0
        self._selection = replace(self._selection, is_portable=is_whole)
        # Matmuls and kernels make no NaN of a filler, so a head without other ops needs no gates.
        gate = self._selection.gate if self._has_row_ops else lambda x: x
        arrays = [*(gate(operand.array) for operand in self._operands), *self._selection.arrays]
        arrays = [a if is_differentiable(a) else mx.stop_gradient(a) for a in arrays]
        if is_whole:
            return list(map(gate, self._whole(arrays)))
        # With the caller's own nodes as operands, second derivatives would sometimes meet the fault
        # of compile that csrc/mlx_internals/merging.h describes.
        arrays = list(map(Sequencer(self._call.stream).distinct, [*arrays, self._steepness]))
        results = _core.two_pass(self._forward, self._backward, arrays, self._call.stream)
        return list(map(gate, results))

    def _whole(self, arrays: Arrays) -> Arrays:
        """Computes the results in ordinary ops, without chunks."""
        run = self._start(plan_whole(self._job), arrays, NoSequencer(self._call.stream))
        (chunk,) = run.plan.chunks
        results = self._tail(self._head(run, chunk), chunk)
        if self._selection.size == 0:  # Only their types are needed.
            return [mx.zeros(self._selection.tokens, result.dtype) for result in results]
        return list(map(run.selection.scatter, results))

    def _forward(self, arrays: Arrays) -> Arrays:
        with mx.stream(self._call.stream):
            run = self._start(plan_pass(self._job, []), arrays, Sequencer(self._call.stream))
            all_results = []
            for chunk in run.plan.chunks:
                all_results.append(self._tail(self._head(run, chunk), chunk))
                run.sequencer.done(*all_results[-1])
            return list(map(run.selection.scatter, _join(all_results)))

    def _backward(
        self,
        arrays: Arrays,
        cotangents: dict[int, mx.array],
        positions: list[int],
        state: _core.ValueState,
    ) -> tuple[Arrays, Arrays]:
        """Returns the results, if the forward pass can be spared, and the wanted gradients."""
        wanted = [self._operands[i] for i in positions]
        per_token = [operand for operand in wanted if isinstance(operand, PerToken)]
        trained = [operand for operand in wanted if isinstance(operand, Shared)]
        # A row's gradient is its cotangent times a vector that does not depend on the cotangent.
        # So where the cotangent needs the loss, as in DPO, this pass can still give both: it takes
        # a cotangent of ones, and scales the rows afterwards. That fails for a weight's gradient,
        # which is a sum over rows, and for the cotangents of two results.
        is_needed_first = state == _core.ValueState.needed_first
        scales_later = is_needed_first and not trained and len(cotangents) == 1
        gives_results = scales_later or state == _core.ValueState.not_needed_yet

        with mx.stream(self._call.stream):
            sequencer = Sequencer(self._call.stream, *([] if scales_later else cotangents.values()))
            run = self._start(plan_pass(self._job, trained), arrays, sequencer)
            real = {
                i: run.selection.gather_cotangent(sequencer.distinct(x))
                for i, x in cotangents.items()
            }
            taken = (
                {i: mx.ones(x.shape, x.dtype) for i, x in real.items()} if scales_later else real
            )
            sums, needing_grad = Sums(trained, run.plan.sums_in_float32), self._dependents(wanted)
            scale = self._loss_scale(run.plan, list(taken.values()), arrays[-1], needing_grad)
            taken = {i: scale.up(x) for i, x in taken.items()}
            all_results, all_rows = [], []
            for chunk in run.plan.chunks:
                results, gradients = self._chunk_backward(
                    run, chunk, taken, needing_grad, sums, scale
                )
                all_results.append(results if gives_results else [])
                all_rows.append([scale.down(gradients[operand]) for operand in per_token])
                sequencer.done(*all_results[-1], *all_rows[-1], *sums.totals.values())

            gradients = {operand: sums.result(operand) for operand in trained}
            for operand, gradient in zip(per_token, _join(all_rows), strict=True):
                if scales_later:
                    (cotangent,) = real.values()
                    gradient = (gradient * cotangent[:, None]).astype(gradient.dtype)
                gradients[operand] = run.selection.scatter(gradient)
            results = list(map(run.selection.scatter, _join(all_results)))
            return results, [gradients[operand] for operand in wanted]

    def _loss_scale(
        self, plan: Plan, cotangents: Arrays, steepness: mx.array, needing_grad: set[Node]
    ) -> LossScale:
        if not any(m.dtype == mx.float16 and m in needing_grad for m in self._job.matmuls):
            return LossScale()
        sums_rows = any(isinstance(x, Shared) and x in needing_grad for x in self._tail_inputs)
        rows = plan.chunks[0].stop
        return LossScale.of(cotangents, steepness, rows if sums_rows else 0)

    def _chunk_backward(
        self,
        run: _Pass,
        chunk: slice,
        cotangents: dict[int, mx.array],
        needing_grad: set[Node],
        sums: Sums,
        scale: LossScale,
    ) -> tuple[Arrays, dict[Node, mx.array]]:
        """Returns a chunk's results and per-token gradients. Adds the shared ones to `sums`."""
        known = self._head(run, chunk)
        results, gradients = self._tail_backward(known, chunk, cotangents, needing_grad)
        for operand in sums.trained:
            if operand in gradients:
                sums.add(operand, gradients[operand], scale)
        for runner in reversed(run.matmuls):
            if runner.matmul in needing_grad:
                hidden, gradient = runner.matmul.hidden, gradients[runner.matmul]
                wants_hidden = hidden in needing_grad
                by_hidden = runner.backward(known[hidden], gradient, wants_hidden, sums, scale)
                if by_hidden is not None:
                    so_far = gradients.get(hidden)
                    gradients[hidden] = by_hidden if so_far is None else so_far + by_hidden
        return results, gradients

    def _tail_backward(
        self,
        known: dict[Node, mx.array],
        chunk: slice,
        cotangents: dict[int, mx.array],
        needing_grad: set[Node],
    ) -> tuple[Arrays, dict[Node, mx.array]]:
        """Has MLX differentiate the loss and the row-wise ops, back to the matmuls and operands."""
        inputs = self._tail_inputs

        def tail(arrays: Arrays) -> Arrays:
            results = self._tail(dict(zip(inputs, arrays, strict=True)), chunk)
            return [x if i in cotangents else mx.stop_gradient(x) for i, x in enumerate(results)]

        wanted = {node: i for i, node in enumerate(inputs) if node in needing_grad}
        results, gradients = _core.nested_vjp(
            tail,
            [known[node] for node in inputs],
            list(wanted.values()),
            [cotangent[chunk] for cotangent in cotangents.values()],
            self._call.stream,
        )
        return results, dict(zip(wanted, gradients, strict=True))

    def _start(self, plan: Plan, arrays: Arrays, sequencer: Sequencer) -> _Pass:
        arrays, count = list(map(sequencer.distinct, arrays)), len(self._operands)
        operands: dict[Node, mx.array] = dict(zip(self._operands, arrays, strict=False))
        matmuls = [
            MatmulRunner(*planned, operands, sequencer, self._selection.is_portable)
            for planned in plan.matmuls.items()
        ]
        own = arrays[count : count + len(self._selection.arrays)]
        selection = replace(self._selection, arrays=own)
        return _Pass(plan, operands, selection, sequencer, matmuls)

    def _head(self, run: _Pass, chunk: slice) -> dict[Node, mx.array]:
        """Evaluates the operands and the matmuls for one chunk."""
        known = dict(run.arrays)
        for node, x in run.arrays.items():
            if isinstance(node, PerToken):
                known[node] = run.selection.gather(run.sequencer.after(x), chunk)
        for runner in run.matmuls:
            known[runner.matmul] = runner.forward(known[runner.matmul.hidden])
        return known

    def _tail(self, known: dict[Node, mx.array], chunk: slice) -> Arrays:
        """Evaluates the row-wise ops and the loss for one chunk."""
        return self._row_loss(*evaluate(self._roots, known, chunk.stop - chunk.start))

    def _dependents(self, operands: list[Operand]) -> set[Node]:
        """Finds the operands, and every node through which a gradient reaches one."""
        found: set[Node] = set(operands)
        for node in self._nodes:
            if found.intersection(node.inputs) and not is_stop(node):
                found.add(node)
        return found


def _join(chunks: list[Arrays]) -> Arrays:
    return [mx.concatenate(list(parts)) for parts in zip(*chunks, strict=True)]
