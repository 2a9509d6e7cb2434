"""The order of a chunked pass."""

import mlx.core as mx

from .. import _core

# MLX's transforms recurse along a chain of steps, and a far longer one overflows the stack.
MOST_STEPS = 2048


class Pace:
    """Has each step wait for the last one, so that only one step's temporaries are alive."""

    def __init__(self, stream: mx.Stream, *start: mx.array) -> None:
        self._stream = stream
        self._done = list(start)

    def after(self, x: mx.array) -> mx.array:
        """`x`, once the last step is done."""
        return _core.after(x, self._done, self._stream)

    def apart(self, x: mx.array) -> mx.array:
        """`x` under a new identity. Compile crashes on the twin slices of two passes otherwise."""
        return _core.after(x, [], self._stream)

    def zeros(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        """Compile would share `mx.zeros` among the steps, and each would have to copy it."""
        return mx.broadcast_to(self.after(mx.array(0, dtype)), shape)

    def done(self, *results: mx.array | None) -> None:
        """Ends a step. A result that is left out could be put off, with all that it needs."""
        self._done = [result for result in results if result is not None]


class Unpaced(Pace):
    """For a pass of one step, which must hold none of our primitives."""

    def after(self, x: mx.array) -> mx.array:
        return x

    apart = after


def spans(length: int, most: int) -> list[slice]:
    """As few as will do, of about one size."""
    count = -(-length // most)
    return [slice(i * length // count, (i + 1) * length // count) for i in range(count)]
