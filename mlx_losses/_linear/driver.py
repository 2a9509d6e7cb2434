"""Runs a loss over chunks of the tokens.

When MLX asks for the gradients, the cotangent is known. So each chunk's logits give loss and
gradient together, and chunking takes no more matmuls than whole logits would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx

from .. import _core
from .._arguments import Call, is_float
from .matrix import Arrays, Matrix
from .pace import MOST_STEPS, Pace, Unpaced, spans
from .selection import Selection
from .sums import Sums
from .terms import Operand, PerToken, Product, Shared, Step, Term, evaluate, walk

# A loss: from some rows of its operands to its fields, each with one value per row.
Rows = Callable[..., Arrays]


@dataclass(frozen=True)
class _Pass:
    """One pass over the chunks, with its own copies of the operands."""

    arrays: dict[Term, mx.array]
    selection: Selection
    pace: Pace


class Driver:
    """Evaluates `terms` for the selected tokens, a chunk at a time, and passes them to `rows`."""

    def __init__(
        self,
        call: Call,
        rows: Rows,
        terms: list[Term],
        tokens: int,
        selection: Selection,
        chunk_size: int | None,
    ) -> None:
        self._call, self._rows, self._terms = call, rows, terms
        self._tokens, self._selection, self._chunk_size = tokens, selection, chunk_size
        self._parts = walk(terms)
        self._operands = [part for part in self._parts if isinstance(part, Operand)]
        products = [part for part in self._parts if isinstance(part, Product)]
        most_tiles = 0 if call.plain else MOST_STEPS // len(products)
        self._matrices = [Matrix(p, tokens, selection.slots, most_tiles) for p in products]
        # The tail is what follows the matmuls: the steps, and the loss.
        tail = walk(terms, lambda term: isinstance(term, Step))
        self._tail_inputs = [part for part in tail if not isinstance(part, Step)]

    def run(self) -> Arrays:
        arrays = [*(operand.array for operand in self._operands), *self._selection.arrays]
        arrays = [a if is_float(a) else mx.stop_gradient(a) for a in arrays]
        if self._call.plain or self._selection.slots == 0:
            return self._whole(arrays)
        return _core.two_pass(self._forward, self._backward, arrays, self._call.stream)

    def _whole(self, arrays: Arrays) -> Arrays:
        """In ordinary ops, without chunks."""
        run, slots = self._start(arrays, Unpaced(self._call.stream)), self._selection.slots
        fields = self._fields(self._chunk(run, slice(0, slots)), slots)
        if slots == 0:  # Only their types are needed.
            return [mx.zeros(self._tokens, field.dtype) for field in fields]
        return list(map(run.selection.spread, fields))

    def _forward(self, arrays: Arrays) -> Arrays:
        with mx.stream(self._call.stream):
            run, chunks = self._start(arrays, Pace(self._call.stream)), []
            for span in self._spans([]):
                chunks.append(self._fields(self._chunk(run, span), span.stop - span.start))
                run.pace.done(*chunks[-1])
            return [run.selection.spread(field) for field in _join(chunks)]

    def _backward(
        self,
        arrays: Arrays,
        cotangents: dict[int, mx.array],
        positions: list[int],
        values: _core.Values,
    ) -> tuple[Arrays, Arrays]:
        wanted = [self._operands[i] for i in positions]
        per_token = [operand for operand in wanted if isinstance(operand, PerToken)]
        trained = [operand for operand in wanted if isinstance(operand, Shared)]
        # A row's gradient is its cotangent times a vector that does not depend on the cotangent.
        # So where that needs the loss, as in DPO, this pass can still give both: it takes ones,
        # and the rows are scaled afterwards. A sum over the rows cannot be, nor can two fields.
        scales_later = values == _core.Values.needed_first and not trained and len(cotangents) == 1
        gives_values = scales_later or values == _core.Values.not_needed_yet

        with mx.stream(self._call.stream):
            pace = Pace(self._call.stream, *([] if scales_later else cotangents.values()))
            run, chunks = self._start(arrays, pace), self._spans(trained)
            real = {i: run.selection.take_cotangent(pace.apart(x)) for i, x in cotangents.items()}
            taken = (
                {i: mx.ones(x.shape, x.dtype) for i, x in real.items()} if scales_later else real
            )
            sums, moving = Sums(trained, len(chunks)), self._depending_on(wanted)
            all_fields, all_rows = [], []
            for span in chunks:
                fields, gradients = self._chunk_backward(run, span, taken, moving, sums)
                all_fields.append(fields if gives_values else [])
                all_rows.append([gradients[operand] for operand in per_token])
                pace.done(*all_fields[-1], *all_rows[-1], *sums.totals.values())

            results: dict[Term, mx.array] = {operand: sums.result(operand) for operand in trained}
            for operand, gradient in zip(per_token, _join(all_rows), strict=True):
                if scales_later:
                    (cotangent,) = real.values()
                    gradient = (gradient * cotangent[:, None]).astype(gradient.dtype)
                results[operand] = run.selection.spread(gradient)
            fields = [run.selection.spread(field) for field in _join(all_fields)]
            return fields, [results[operand] for operand in wanted]

    def _chunk_backward(
        self,
        run: _Pass,
        span: slice,
        cotangents: dict[int, mx.array],
        moving: set[Term],
        sums: Sums,
    ) -> tuple[Arrays, dict[Term, mx.array]]:
        """One chunk's fields and the gradients of its rows. Adds the others to `sums`."""
        known = self._chunk(run, span)
        fields, gradients = self._tail_backward(known, span, cotangents, moving)
        for operand in sums.trained:
            if operand in gradients:
                sums.add(operand, gradients[operand])
        for matrix in reversed(self._matrices):
            if matrix.product in moving:
                hidden, gradient = matrix.product.inputs[0], gradients[matrix.product]
                arrays = [known[operand] for operand in matrix.operands]
                by_hidden = matrix.backward(
                    arrays, known[hidden], gradient, hidden in moving, sums, run.pace
                )
                if by_hidden is not None:
                    so_far = gradients.get(hidden)
                    gradients[hidden] = by_hidden if so_far is None else so_far + by_hidden
        return fields, gradients

    def _tail_backward(
        self,
        known: dict[Term, mx.array],
        span: slice,
        cotangents: dict[int, mx.array],
        moving: set[Term],
    ) -> tuple[Arrays, dict[Term, mx.array]]:
        """MLX differentiates the steps and the loss, back to the products and operands."""
        inputs = self._tail_inputs

        def tail(arrays: Arrays) -> Arrays:
            fields = self._fields(dict(zip(inputs, arrays, strict=True)), span.stop - span.start)
            return [x if i in cotangents else mx.stop_gradient(x) for i, x in enumerate(fields)]

        wanted = {term: i for i, term in enumerate(inputs) if term in moving}
        fields, gradients = _core.nested_vjp(
            tail,
            [known[term] for term in inputs],
            list(wanted.values()),
            [cotangent[span] for cotangent in cotangents.values()],
            self._call.stream,
        )
        return fields, dict(zip(wanted, gradients, strict=True))

    def _start(self, arrays: Arrays, pace: Pace) -> _Pass:
        arrays, count = list(map(pace.apart, arrays)), len(self._operands)
        selection = replace(self._selection, arrays=arrays[count:])
        return _Pass(dict(zip(self._operands, arrays, strict=False)), selection, pace)

    def _chunk(self, run: _Pass, span: slice) -> dict[Term, mx.array]:
        """The operands and the products, for these slots."""
        known = {
            term: run.selection.take(run.pace.after(x), span) if isinstance(term, PerToken) else x
            for term, x in run.arrays.items()
        }
        for matrix in self._matrices:
            hidden, *arrays = (known[term] for term in matrix.product.inputs)
            if not (matrix.supports_vmap() or self._call.plain):
                hidden = _core.refuse_vmap(hidden, str(self._vmap_error()), self._call.stream)
            known[matrix.product] = matrix.forward(arrays, hidden, run.pace)
        return known

    def _fields(self, known: dict[Term, mx.array], rows: int) -> Arrays:
        return self._rows(*evaluate(self._terms, known, rows))

    def _depending_on(self, operands: list[Operand]) -> set[Term]:
        found: set[Term] = set(operands)
        for part in self._parts:
            if found.intersection(part.inputs):
                found.add(part)
        return found

    def _spans(self, trained: list[Shared]) -> list[slice]:
        slots = self._selection.slots
        size = self._chunk_size or self._default_chunk_size(trained)
        return spans(slots, max(size, -(-slots // MOST_STEPS)))

    def _default_chunk_size(self, trained: list[Shared]) -> int:
        """All the slots, unless chunks save more memory than their sums take."""
        slots, matrices = self._selection.slots, self._matrices
        size = max(matrix.fast_chunk_size(trained) for matrix in matrices)
        saved = max(matrix.logits_bytes(slots - size) for matrix in matrices)
        if saved <= sum(matrix.bytes_for_sums(trained) for matrix in matrices):
            size = slots
        # Two chunks need no float32 sum, and leave room for the tiles.
        return min(size, -(-self._tokens // 2)) if any(m.converts for m in matrices) else size

    def _vmap_error(self) -> ValueError:
        """MLX's own would say only "NYI"."""
        return self._call.error(
            "mx.vmap cannot map a quantized head, as MLX has no rule for its matmul. Pass the "
            "mapped axis as one more axis of tokens, or dequantize the head."
        )


def _join(chunks: list[Arrays]) -> Arrays:
    return [mx.concatenate(list(parts)) for parts in zip(*chunks, strict=True)]
