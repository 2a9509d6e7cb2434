"""Runs a loss on logits over chunks of the tokens.

When MLX asks for the gradients, the cotangent is known. So each chunk's logits give loss and
gradient together, and chunking takes no more matmuls than whole logits would.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx

from .. import _core, _options
from .._arguments import Call, is_float
from . import draws
from .head import Source
from .pace import MOST_STEPS, Pace, spans
from .projection import Arrays, Backward, Chunk

# (each source's logits..., each per-token array..., each shared array...) -> the rows' results
Rows = Callable[..., mx.array]


def by_chunks(
    call: Call,
    rows: Rows,
    sources: Sequence[Source],
    per_token: Sequence[mx.array] = (),
    shared: Sequence[mx.array] = (),
    chunk_size: int | None = None,
) -> mx.array:
    """Only the first source gets gradients."""
    chunk_size = _options.chunk_size(call, chunk_size)
    shape, tokens = sources[0].hidden.shape[:-1], sources[0].projection.tokens
    student, *teachers = (
        [source.hidden.reshape(tokens, source.hidden.shape[-1]), *source.projection.arrays]
        for source in sources
    )
    fixed = [a for arrays in (*teachers, [a.flatten() for a in per_token], shared) for a in arrays]
    operands = [a if is_float(a) else mx.stop_gradient(a) for a in student]
    operands += map(mx.stop_gradient, fixed)

    may_draw = any(source.projection.likely_wanted is not None for source in sources)
    first_draw = draws.position() if may_draw else None
    driver = _Driver(call, rows, sources, len(per_token), chunk_size, first_draw)
    if tokens == 0:  # Before 0.32.5, MLX crashes on some empty matmuls.
        logits = [mx.zeros((0, s.projection.classes), s.projection.dtype) for s in sources]
        results = rows(*logits, *(a.flatten() for a in per_token), *shared)
    elif call.plain:
        results = driver.whole(operands)
    else:
        results = _core.two_pass(driver.forward, driver.backward, operands, call.stream)
    return results.reshape(shape + results.shape[1:])


@dataclass(frozen=True)
class _Operands:
    hidden: Arrays
    arrays: list[Arrays]
    per_token: Arrays
    shared: Arrays


@dataclass
class _Driver:
    call: Call
    rows: Rows
    sources: Sequence[Source]
    per_token_count: int
    chunk_size: int | None
    first_draw: mx.array | None  # None where no head can draw random numbers.
    has_run: bool = False

    def whole(self, operands: Arrays) -> mx.array:
        """In ordinary ops, without chunks."""
        given = self._sort(operands)
        each = zip(self.sources, given.arrays, given.hidden, strict=True)
        logits = [source.projection.function(arrays, hidden) for source, arrays, hidden in each]
        return self.rows(*logits, *given.per_token, *given.shared)

    def forward(self, operands: Arrays) -> mx.array:
        pace, student, values = Pace(self.call.stream), self.sources[0].projection, []
        with self._one_pass(operands) as given:
            for span in self._spans([]):
                chunk = self._chunk(given, span, pace)
                logits = student.logits(given.arrays[0], chunk.hidden, pace)
                values.append(self.rows(logits, *chunk.others))
                pace.done(values[-1])
            return mx.concatenate(values)

    def backward(
        self, operands: Arrays, cotangent: mx.array, wanted: list[int], gives_value: bool
    ) -> Arrays:
        # The hidden states are operand 0, and their projection's arrays come next.
        pace, student = Pace(self.call.stream, cotangent), self.sources[0].projection
        trained, values, by_hidden = [i - 1 for i in wanted if i > 0], [], []
        with self._one_pass(operands) as given:
            chunks, arrays = self._spans(trained), given.arrays[0]
            run = Backward(pace, 0 in wanted, trained, len(chunks))
            cotangent = Pace(self.call.stream).after(cotangent)
            for span in chunks:
                chunk = self._chunk(given, span, pace)
                value, gradient = student.backward(arrays, chunk, cotangent[span], run)
                values.append(value)
                by_hidden += [] if gradient is None else [gradient]
                pace.done(value if gives_value else None, gradient, *run.sums.values())
            gradients = [mx.concatenate(by_hidden)] if by_hidden else []
            gradients += [run.sums[i].astype(arrays[i].dtype) for i in trained]
            return [mx.concatenate(values), *gradients]

    @contextmanager
    def _one_pass(self, operands: Arrays) -> Iterator[_Operands]:
        # Only the first pass moves the random sequence on.
        start = self.first_draw if self.has_run else None
        replay = nullcontext() if start is None else draws.again(start)
        self.has_run = True
        with mx.stream(self.call.stream), replay:
            # Compile crashes on the twin slices of two passes, unless it cannot see them.
            yield self._sort([Pace(self.call.stream).after(operand) for operand in operands])

    def _sort(self, operands: Arrays) -> _Operands:
        rest, hidden, arrays = iter(operands), [], []
        for source in self.sources:
            hidden.append(next(rest))
            arrays.append(list(islice(rest, len(source.projection.arrays))))
        return _Operands(hidden, arrays, list(islice(rest, self.per_token_count)), list(rest))

    def _spans(self, trained: list[int]) -> list[slice]:
        student = self.sources[0].projection
        if self.first_draw is not None:
            trained = student.likely_wanted or []
        size = self.chunk_size or student.chunk_size(trained)
        return spans(student.tokens, max(size, -(-student.tokens // MOST_STEPS)))

    def _chunk(self, given: _Operands, span: slice, pace: Pace) -> Chunk:
        hidden = [
            self._guard_vmap(source, pace.after(states)[span])
            for source, states in zip(self.sources, given.hidden, strict=True)
        ]
        teachers = list(zip(self.sources, given.arrays, hidden, strict=True))[1:]
        others = [source.projection.logits(arrays, rows, pace) for source, arrays, rows in teachers]
        others += [*(array[span] for array in given.per_token), *given.shared]
        return Chunk(hidden[0], self.rows, others)

    def _guard_vmap(self, source: Source, hidden: mx.array) -> mx.array:
        """MLX's own error would say only "NYI"."""
        if source.projection.supports_vmap():
            return hidden
        error = self.call.error(
            "mx.vmap cannot map a quantized head, as MLX has no rule for its matmul. Pass the "
            "mapped axis as one more axis of tokens, or dequantize the head."
        )
        return _core.refuse_vmap(hidden, str(error), self.call.stream)
