"""Gathers the rows that count into slots, so that the others reach no matmul."""

from dataclasses import dataclass

import mlx.core as mx

from .. import _core
from .._arguments import is_float


@dataclass(frozen=True)
class Selection:
    """Without `arrays`, each token is its own slot."""

    slots: int
    # Whether each token counts, the token in each slot, the slot of each token, and, unless they
    # all are, whether each slot is in use. They are a list so that they can be a pass's operands.
    arrays: list[mx.array]

    @staticmethod
    def of(tokens: int, counted: mx.array | None, max_counted: int | None) -> "Selection":
        if counted is None:
            return Selection(tokens, [])
        is_exact = _core.evaluate_early(counted)
        if is_exact:
            slots = int(counted.sum())
            if slots in (0, tokens):
                return Selection(slots, [])
        else:
            slots = tokens if max_counted is None else max(min(max_counted, tokens), 1)
        numbers = mx.arange(tokens)
        order = mx.argsort(mx.where(counted, numbers, tokens + numbers))[:slots]
        places = mx.clip(mx.cumsum(counted.astype(mx.int32)) - 1, 0, slots - 1)
        if is_exact:
            return Selection(slots, [counted, order, places])
        # A spare slot repeats a token that counts. What an ignored one holds may be NaN, and zeros
        # could make one, as a temperature of 0 would.
        in_use = numbers[:slots] < counted.sum()
        return Selection(slots, [counted, mx.where(in_use, order, order[0]), places, in_use])

    def take(self, x: mx.array, span: slice) -> mx.array:
        """The rows of `x` in these slots."""
        if not self.arrays:
            return x[span]
        _, order, _, *in_use = self.arrays
        rows = x[order[span]]
        # Where no token counts, there is none to repeat.
        return mx.where(in_use[0][0], rows, mx.array(is_float(x), x.dtype)) if in_use else rows

    def take_cotangent(self, x: mx.array) -> mx.array:
        """For all slots, and 0 for the spare ones."""
        if not self.arrays:
            return x
        _, order, _, *in_use = self.arrays
        return mx.where(in_use[0], x[order], 0) if in_use else x[order]

    def spread(self, x: mx.array) -> mx.array:
        """From a row for each slot to one for each token, with zeros where it does not count."""
        if not self.arrays:
            return x
        counted, _, places, *_ = self.arrays
        return mx.where(counted.reshape(-1, *[1] * (x.ndim - 1)), x[places], 0)
