"""Gathers the tokens that count, so that the ignored ones reach no matmul."""

from dataclasses import dataclass

import mlx.core as mx

from .. import _core
from .._arguments.call import is_differentiable, is_float
from .._lazy.rewrite import take_rows


@dataclass(frozen=True)
class Selection:
    """Packs the rows of the counted tokens, in their order, into `size` slots.

    Under `mx.compile` their number is unknown. `size` is then a bound, and some slots are spare.
    """

    tokens: int
    size: int
    # Empty if every token is its own slot. Otherwise: whether each token counts, the token in each
    # slot, the slot of each token, and, if slots may be spare, whether each is in use. They are a
    # list so that they can be operands of a pass.
    arrays: list[mx.array]
    # Whether MLX itself differentiates the rows' way in and out, in a graph of its own ops alone.
    is_portable: bool = False

    @staticmethod
    def of(tokens: int, counted: mx.array | None, max_counted: int | None) -> "Selection":
        if counted is None:
            return Selection(tokens, tokens, [])
        is_exact = _core.evaluate_early(counted)
        if is_exact:
            size = int(counted.sum())
            if size in (0, tokens):
                return Selection(tokens, size, [])
        else:
            size = tokens if max_counted is None else max(min(max_counted, tokens), 1)
        numbers = mx.arange(tokens)
        order = mx.argsort(mx.where(counted, numbers, tokens + numbers))[:size]
        slots = mx.clip(mx.cumsum(counted.astype(mx.int32)) - 1, 0, size - 1)
        if is_exact:
            return Selection(tokens, size, [counted, order, slots])
        # A spare slot repeats a token that counts. An ignored token's row may hold NaN, and a row
        # of zeros could make one, as a temperature of 0 would.
        in_use = numbers[:size] < counted.sum()
        return Selection(tokens, size, [counted, mx.where(in_use, order, order[0]), slots, in_use])

    def gather(self, x: mx.array, chunk: slice) -> mx.array:
        """Returns the rows of `x` that lie in these slots."""
        if not self.arrays:
            return x[chunk]
        _, order, _, *in_use = self.arrays
        rows = self._take(x, order[chunk])
        if not in_use:
            return rows
        # Where no token counts, there is none to repeat. As a label or an index, -1 is harmless.
        filler = -1 if mx.issubdtype(x.dtype, mx.signedinteger) else is_float(x)
        # Not a scalar: with one, MLX 0.32.2 maps the gradient of this gather wrongly under vmap.
        any_counts = in_use[0][:1].reshape([1] * x.ndim)
        return mx.where(any_counts, rows, mx.array(filler, x.dtype))

    def gather_cotangent(self, x: mx.array) -> mx.array:
        """Returns the cotangent of every slot, which is 0 for a spare one."""
        if not self.arrays:
            return x
        _, order, _, *in_use = self.arrays
        return mx.where(in_use[0], x[order], 0) if in_use else x[order]

    def scatter(self, x: mx.array) -> mx.array:
        """Maps a row for each slot to a row for each token, with zeros for the ignored ones."""
        if not self.arrays:
            return x
        counted, _, slots, *_ = self.arrays
        return mx.where(counted.reshape(-1, *[1] * (x.ndim - 1)), self._take(x, slots), 0)

    def gate(self, x: mx.array) -> mx.array:
        """Returns `x`, but where no token counts, every derivative through it is 0.

        The head then runs on the filler alone, of which its ops may make NaN.
        """
        if len(self.arrays) < 4 or not is_differentiable(x) or x.size == 0:
            return x
        any_counts = self.arrays[3][0]
        if not self.is_portable:
            return _core.gate(x, any_counts, mx.default_stream(mx.default_device()))
        both = mx.stack([mx.stop_gradient(x), x])
        return take_rows(both, mx.stop_gradient(any_counts[None].astype(mx.int32))).squeeze(0)

    def _take(self, x: mx.array, indices: mx.array) -> mx.array:
        return take_rows(x, indices) if self.is_portable else x[indices]
