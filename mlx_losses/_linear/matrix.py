"""Runs one of a head's matmuls on a chunk of tokens, forward and backward.

It can work on a tile of the classes at a time. A trained matrix then needs no second copy of its
gradient, and a CPU can multiply in float32.
"""

import ctypes
import sys
from functools import cache
from typing import Any, TypeAlias, cast

import mlx.core as mx

from .. import _core
from .pace import Pace, spans
from .sums import Sums
from .terms import Product, Shared, set_columns

Arrays: TypeAlias = list[mx.array]

# Enough for a matmul to run at full speed.
CPU_TOKENS, GPU_TOKENS = 512, 1024

_GPU_TILES = 4
_MOST_TILE_BYTES = 16 << 20
_FEWEST_TILE_CLASSES = 64
# For fewer, converting the matrix takes longer than multiplying as it is.
_FEWEST_TOKENS_TO_CONVERT = 32


@cache
def _has_fast_blas() -> bool:
    """MLX's Linux wheel has reference BLAS, unless the process has loaded another first."""
    return sys.platform == "darwin" or hasattr(ctypes.CDLL(None), "cblas_sgemm")


class Matrix:
    """Its methods take `arrays`, the values of the product's `operands` in the pass under way.

    Of all `tokens`, which set how much memory it may take, it multiplies `slots`. It takes at most
    `most_tiles` tiles over all chunks, and none where that is 0.
    """

    def __init__(self, product: Product, tokens: int, slots: int, most_tiles: int) -> None:
        self.product = product
        self.operands = cast(list[Shared], product.inputs[1:])
        self._tokens, self._slots, self._most_tiles = tokens, slots, most_tiles
        self._weight, self._on_cpu = self.operands[0].array, mx.default_device() == mx.cpu
        self._depth = self._weight.shape[1]
        if product.quantization:
            self._depth = self._depth * 32 // product.quantization["bits"]
        # On the CPU, MLX's other matmuls are tens of times slower than float32's.
        self.converts = (
            self._on_cpu
            and self._weight.dtype != mx.float32
            and product.dtype != mx.float64
            and slots >= _FEWEST_TOKENS_TO_CONVERT
            and most_tiles > 0
            and _has_fast_blas()
        )

    def forward(self, arrays: Arrays, hidden: mx.array, pace: Pace) -> mx.array:
        bias = arrays[-1] if self.product.has_bias else None
        if self.product.quantization and not self.converts:
            logits = mx.quantized_matmul(hidden, arrays[0], **self._keywords(arrays))
            return logits if bias is None else logits + bias
        hidden = _mapped_with(bias, hidden)
        if not self.converts:
            return hidden @ arrays[0].T if bias is None else mx.addmm(bias, hidden, arrays[0].T)
        rows, dtype = hidden.astype(mx.float32), self.product.dtype
        logits = pace.zeros((len(hidden), self.product.width), dtype)
        for tile in self._tiles(len(hidden)):
            weight = self._in_float32(arrays, tile, pace).T
            part = rows @ weight if bias is None else mx.addmm(bias[tile], rows, weight)
            logits = set_columns(tile, logits, part.astype(dtype))
            pace.done(logits)
        return logits

    def backward(
        self,
        arrays: Arrays,
        hidden: mx.array,
        gradient: mx.array,
        wants_hidden: bool,
        sums: Sums,
        pace: Pace,
    ) -> mx.array | None:
        """From the logits' gradient to the hidden states'. Adds its operands' to `sums`."""
        trained = [i for i, operand in enumerate(self.operands) if operand in sums.trained]
        by_hidden = None
        if wants_hidden and not self.converts:
            by_hidden = self._transposed(arrays, gradient)
        # A whole term is harmless if it is the whole gradient, is added in place, or is small.
        in_place = self._on_cpu and self.product.dtype == self._weight.dtype == mx.float32
        is_direct = self._weight.dtype == self.product.dtype and (sums.chunks == 1 or in_place)
        if self.converts or not (is_direct or all(map(self._is_bias, trained))):
            pace.done(gradient, by_hidden)
            by_hidden = self._backward_by_tiles(
                arrays, hidden, gradient, by_hidden, wants_hidden, trained, sums, pace
            )
        else:
            for i in trained:
                if self._is_bias(i):
                    sums.add(self.operands[i], gradient.sum(0))
                else:
                    sums.add_product(self.operands[i], gradient.T, hidden)
        return None if by_hidden is None else by_hidden.astype(hidden.dtype)

    def _backward_by_tiles(
        self,
        arrays: Arrays,
        hidden: mx.array,
        gradient: mx.array,
        by_hidden: mx.array | None,
        wants_hidden: bool,
        trained: list[int],
        sums: Sums,
        pace: Pace,
    ) -> mx.array | None:
        """While converting, this makes the hidden states' gradient too."""
        dtype = mx.float32 if self.converts else self.product.dtype
        rows = hidden.astype(dtype)
        for tile in self._tiles(len(hidden)):
            part = pace.after(gradient)[:, tile].astype(dtype)
            if wants_hidden and self.converts:
                weight = self._in_float32(arrays, tile, pace)
                by_hidden = (
                    part @ weight if by_hidden is None else mx.addmm(by_hidden, part, weight)
                )
            by_weight = part.T @ rows
            for i in trained:
                term = part.sum(0) if self._is_bias(i) else by_weight
                if i > 0 and not self._is_bias(i):
                    term = self._through_quantization(i, pace.after(arrays[0])[tile], by_weight)
                sums.add_to_tile(self.operands[i], tile, term, pace)
            pace.done(by_hidden, *sums.totals.values())
        return by_hidden

    def _through_quantization(self, i: int, weight: mx.array, by_weight: mx.array) -> mx.array:
        """The gradient of the scales (operand 1) or offsets (2), from that of what they give."""
        quantization = self.product.quantization or {}
        groups = by_weight.reshape(len(by_weight), -1, quantization["group_size"])
        if i == 1:
            ones = mx.ones(groups.shape[:2], groups.dtype)
            codes = mx.dequantize(weight, ones, mx.zeros_like(ones), **quantization)
            groups = groups * codes.reshape(groups.shape)
        return groups.sum(-1)

    def _transposed(self, arrays: Arrays, gradient: mx.array) -> mx.array:
        if not self.product.quantization:
            return gradient @ arrays[0]
        return mx.quantized_matmul(gradient, arrays[0], transpose=False, **self._keywords(arrays))

    def _in_float32(self, arrays: Arrays, tile: slice, pace: Pace) -> mx.array:
        weight = pace.after(arrays[0])[tile]
        if not self.product.quantization:
            return weight.astype(mx.float32)
        parts = [a[tile] if a.dtype == mx.uint8 else a[tile].astype(mx.float32) for a in arrays]
        return mx.dequantize(weight, dtype=mx.float32, **self._keywords(parts))

    def _keywords(self, arrays: Arrays) -> dict[str, Any]:
        scales_and_offsets = arrays[1 : len(arrays) - self.product.has_bias]
        named = dict(zip(("scales", "biases"), scales_and_offsets, strict=False))
        return {**named, **(self.product.quantization or {})}

    def _is_bias(self, i: int) -> bool:
        return self.product.has_bias and i == len(self.operands) - 1

    def _tile_classes(self, rows: int) -> int:
        """On the CPU. A tile has some float32 copies of its rows of the matrix and its logits."""
        room = min(_MOST_TILE_BYTES, self.logits_bytes(self._tokens) // 4)
        return max(room // (12 * (self._depth + rows)), _FEWEST_TILE_CLASSES)

    def _tiles(self, rows: int) -> list[slice]:
        classes = self.product.width
        count = -(-classes // self._tile_classes(rows)) if self._on_cpu else _GPU_TILES
        count = min(count, max(self._most_tiles * rows // self._slots, 1))
        return spans(classes, -(-classes // count))

    def supports_vmap(self) -> bool:
        return self.converts or not self.product.quantization

    def logits_bytes(self, rows: int) -> int:
        return rows * self.product.width * self.product.dtype.size

    def fast_chunk_size(self, trained: list[Shared]) -> int:
        if self._on_cpu:
            return CPU_TOKENS
        # Each chunk passes over the whole sum, which a GPU does slowly beside its matmuls.
        return max(GPU_TOKENS, self._depth) if self.operands[0] in trained else GPU_TOKENS

    def bytes_for_sums(self, trained: list[Shared]) -> int:
        """Beyond the gradients themselves: a float32 sum, or else a tile on its way into one."""
        arrays = [operand.array for operand in self.operands if operand in trained]
        return sum(a.size * (4 if a.itemsize < 4 else 1) for a in arrays if a.ndim == 2)


def _mapped_with(bias: mx.array | None, rows: mx.array) -> mx.array:
    """`rows`, made to depend on the bias, since `vmap` cannot map `addmm` over the bias alone."""
    if bias is None or not _core.is_traced(bias):
        return rows
    return mx.where(True, rows, mx.stop_gradient(bias)[:1].astype(rows.dtype))
