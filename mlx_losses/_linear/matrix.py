"""The usual projection: a matrix, perhaps quantized, and perhaps a bias.

Knowing that, it can work on a tile of the classes at a time. A trained matrix then needs no second
copy of its gradient, and a CPU can multiply in float32.
"""

import ctypes
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx

from .. import _core
from .pace import MOST_STEPS, Pace, spans
from .projection import CPU_TOKENS, Arrays, Backward, Chunk, Projection, pull_back

_GPU_TILES = 4
_MOST_TILE_BYTES = 16 << 20
_FEWEST_TILE_CLASSES = 64
# For fewer, converting the matrix takes longer than multiplying as it is.
_FEWEST_TOKENS_TO_CONVERT = 64


@cache
def _has_fast_blas() -> bool:
    """MLX's Linux wheel has reference BLAS, unless the process has loaded another first."""
    return sys.platform == "darwin" or hasattr(ctypes.CDLL(None), "cblas_sgemm")


@dataclass(frozen=True)
class Layout:
    """The arrays are the weight, the scales and offsets of a quantized one, and the bias."""

    has_bias: bool
    quantization: dict[str, Any] | None = None

    def split(self, arrays: Arrays) -> tuple[Arrays, mx.array | None]:
        return (arrays[:-1], arrays[-1]) if self.has_bias else (arrays, None)

    def __call__(self, arrays: Arrays, hidden: mx.array) -> mx.array:
        """As MLX's own layers do it."""
        matrix, bias = self.split(arrays)
        if self.quantization:
            logits = mx.quantized_matmul(hidden, matrix[0], **self._keywords(matrix[1:]))
            return logits if bias is None else logits + bias
        hidden = _mapped_with(bias, hidden)
        return hidden @ matrix[0].T if bias is None else mx.addmm(bias, hidden, matrix[0].T)

    def in_float32(self, arrays: Arrays, tile: slice, pace: Pace) -> mx.array:
        weight, *rest = self.split(arrays)[0]
        weight = pace.after(weight)[tile]
        if not self.quantization:
            return weight.astype(mx.float32)
        rest = [a[tile] if a.dtype == mx.uint8 else a[tile].astype(mx.float32) for a in rest]
        return mx.dequantize(weight, dtype=mx.float32, **self._keywords(rest))

    def _keywords(self, scales_and_offsets: Arrays) -> dict[str, Any]:
        arrays = dict(zip(("scales", "biases"), scales_and_offsets, strict=False))
        return {**arrays, **(self.quantization or {})}


@dataclass
class Matrix(Projection):
    function: Layout
    width: int = field(kw_only=True)

    def logits(self, arrays: Arrays, hidden: mx.array, pace: Pace) -> mx.array:
        if not self._converts():
            return self.function(arrays, hidden)
        bias = self.function.split(arrays)[1]
        rows = _mapped_with(bias, hidden).astype(mx.float32)
        logits = _zeros((len(hidden), self.classes), self.dtype, pace)
        for tile in self._tiles(len(hidden)):
            weight = self.function.in_float32(arrays, tile, pace).T
            part = rows @ weight if bias is None else mx.addmm(bias[tile], rows, weight)
            logits = _set(logits, tile, part.astype(self.dtype))
            pace.done(logits)
        return logits

    def backward(
        self, arrays: Arrays, chunk: Chunk, cotangent: mx.array, run: Backward
    ) -> tuple[mx.array, mx.array | None]:
        sums_a_matrix = run.chunks > 1 and 0 in run.wanted
        if self._trains_quantization(run.wanted) or not (self._converts() or sums_a_matrix):
            return super().backward(arrays, chunk, cotangent, run)
        hidden, by_hidden = chunk.hidden, None
        logits = self.logits(arrays, hidden, run.pace)
        value, (gradient,) = pull_back(chunk.rows, [logits], chunk.others, cotangent)
        if run.wants_hidden and not self._converts():
            by_hidden = gradient @ arrays[0]

        if mx.default_device() == mx.cpu and self.dtype == arrays[0].dtype == mx.float32:
            _add_in_place(gradient, hidden, run)
        else:
            run.pace.done(gradient, by_hidden)
            by_hidden = self._add_by_tiles(arrays, gradient, hidden, by_hidden, run)
        return value, None if by_hidden is None else by_hidden.astype(hidden.dtype)

    def _add_by_tiles(
        self,
        arrays: Arrays,
        gradient: mx.array,
        hidden: mx.array,
        by_hidden: mx.array | None,
        run: Backward,
    ) -> mx.array | None:
        """While converting, this makes the hidden states' gradient too."""
        dtype = mx.float32 if self._converts() else self.dtype
        rows = hidden.astype(dtype)
        for tile in self._tiles(len(hidden)):
            part = run.pace.after(gradient)[:, tile].astype(dtype)
            if run.wants_hidden and self._converts():
                weight = self.function.in_float32(arrays, tile, run.pace)
                by_hidden = (
                    part @ weight if by_hidden is None else mx.addmm(by_hidden, part, weight)
                )
            for i in run.wanted:
                term = part.T @ rows if i == 0 else part.sum(0)
                if i not in run.sums:
                    run.sums[i] = _zeros(arrays[i].shape, run.type_of_sum(arrays[i]), run.pace)
                run.sums[i] = run.sums[i].at[tile].add(term.astype(run.sums[i].dtype))
            run.pace.done(by_hidden, *run.sums.values())
        return by_hidden

    def supports_vmap(self) -> bool:
        return self._converts() or not self.function.quantization

    def _converts(self) -> bool:
        """On the CPU, MLX's other matmuls are tens of times slower than float32's."""
        is_slow = self.arrays[0].dtype != mx.float32 and self.dtype != mx.float64
        return (
            is_slow
            and self.tokens >= _FEWEST_TOKENS_TO_CONVERT
            and self._tile_classes(min(self.tokens // 2, CPU_TOKENS)) >= _FEWEST_TILE_CLASSES
            and mx.default_device() == mx.cpu
            and _has_fast_blas()
        )

    def _trains_quantization(self, wanted: list[int]) -> bool:
        return any(0 < i < len(self.arrays) - self.function.has_bias for i in wanted)

    def _tile_classes(self, tokens: int) -> int:
        """On the CPU. A tile has some float32 copies of its rows of the matrix and its logits."""
        room = min(_MOST_TILE_BYTES, self.tokens * self.classes * self.dtype.size // 4)
        return room // (12 * (self.width + tokens) or 1)

    def _tiles(self, tokens: int) -> list[slice]:
        count = _GPU_TILES
        if mx.default_device() == mx.cpu:
            count = -(-self.classes // max(self._tile_classes(tokens), _FEWEST_TILE_CLASSES))
        count = min(count, max(MOST_STEPS * tokens // self.tokens, 1))
        return spans(self.classes, -(-self.classes // count))

    def chunk_size(self, wanted: list[int]) -> int:
        size = super().chunk_size(wanted)
        # Two chunks need no float32 sum, and leave room for the tiles.
        return min(size, -(-self.tokens // 2)) if self._converts() else size

    def _fast_chunk_size(self, wanted: list[int]) -> int:
        size = super()._fast_chunk_size(wanted)
        # Each chunk passes over the whole sum, which a GPU does slowly beside its matmuls.
        return max(size, self.width) if 0 in wanted and mx.default_device() == mx.gpu else size

    def _bytes_for_sums(self, wanted: list[int]) -> int:
        if self._trains_quantization(wanted):
            return super()._bytes_for_sums(wanted)
        if 0 not in wanted:
            return 0
        weight = self.arrays[0]
        return weight.size * (4 if weight.itemsize < 4 else 1)


def _mapped_with(bias: mx.array | None, rows: mx.array) -> mx.array:
    """`rows`, made to depend on the bias, since `vmap` cannot map `addmm` over the bias alone."""
    if bias is None or not _core.is_traced(bias):
        return rows
    return mx.where(True, rows, mx.stop_gradient(bias)[:1].astype(rows.dtype))


def _add_in_place(gradient: mx.array, hidden: mx.array, run: Backward) -> None:
    """The CPU's matmul can add into an array that nothing else holds."""
    for i in run.wanted:
        if i > 0:
            run.sums[i] = run.sums.get(i, 0) + gradient.sum(0)
        elif i in run.sums:
            run.sums[i] = mx.addmm(run.sums[i], gradient.T, hidden)
        else:
            run.sums[i] = gradient.T @ hidden


def _zeros(shape: tuple[int, ...], dtype: mx.Dtype, pace: Pace) -> mx.array:
    """Compile would share `mx.zeros` among the chunks, and each would have to copy it."""
    return mx.broadcast_to(pace.after(mx.array(0, dtype)), shape)


def _set(logits: mx.array, tile: slice, part: mx.array) -> mx.array:
    logits = mx.array(logits)
    logits[:, tile] = part
    return logits
