"""What turns a chunk of hidden states into logits, and carries their gradient back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import mlx.core as mx

from .._arguments import is_float
from .pace import Pace

Arrays: TypeAlias = list[mx.array]

# Enough for a matmul to run at full speed.
CPU_TOKENS, GPU_TOKENS = 512, 1024


def pull_back(
    function: Callable[..., mx.array], moving: Arrays, fixed: Arrays, cotangent: mx.array
) -> tuple[mx.array, Arrays]:
    """`function(*moving, *fixed)`, and the gradients of `moving`.

    What a function merely captures, `mx.vjp` would follow back through every earlier chunk.
    """

    def of_all(*arrays: mx.array) -> mx.array:
        return function(*arrays[: len(moving)], *map(mx.stop_gradient, arrays[len(moving) :]))

    (value,), gradients = mx.vjp(of_all, [*moving, *fixed], [cotangent])
    return value, gradients[: len(moving)]


@dataclass(frozen=True)
class Chunk:
    """Some tokens. Their loss is `rows(logits, *others)`."""

    hidden: mx.array
    rows: Callable[..., mx.array]
    others: Arrays


@dataclass
class Backward:
    """One backward pass, over all its chunks."""

    pace: Pace
    wants_hidden: bool
    wanted: list[int]  # Positions among the projection's arrays.
    chunks: int
    sums: dict[int, mx.array] = field(default_factory=dict)

    def type_of_sum(self, array: mx.array) -> mx.Dtype:
        """In half precision, a sum's error would grow with the number of chunks."""
        return mx.float32 if self.chunks > 2 and array.itemsize < 4 else array.dtype


@dataclass
class Projection:
    """Any function of some arrays and hidden states. MLX differentiates it, chunk by chunk."""

    function: Callable[[Arrays, mx.array], mx.array]
    arrays: Arrays
    classes: int
    dtype: mx.Dtype  # Of the logits.
    tokens: int  # In all chunks.
    # Where a function may draw random numbers, both passes must take the same chunks. They are
    # then sized for these arrays' gradients.
    likely_wanted: list[int] | None = None

    def logits(self, arrays: Arrays, hidden: mx.array, pace: Pace) -> mx.array:
        return self.function(arrays, hidden)

    def backward(
        self, arrays: Arrays, chunk: Chunk, cotangent: mx.array, run: Backward
    ) -> tuple[mx.array, mx.array | None]:
        """One chunk's loss and the gradient of its hidden states. Adds the others to the sums."""
        # Frozen floats move too: an outer pass may want them. Their gradients are never evaluated.
        floats = [i for i, array in enumerate(arrays) if is_float(array)]
        others = [i for i in range(len(arrays)) if i not in floats]

        def loss(hidden: mx.array, *rest: mx.array) -> mx.array:
            given = dict(zip(floats + others, rest, strict=False))
            logits = self.function([given[i] for i in range(len(arrays))], hidden)
            return chunk.rows(logits, *rest[len(arrays) :])

        moving = [chunk.hidden, *(arrays[i] for i in floats)]
        fixed = [*(arrays[i] for i in others), *chunk.others]
        value, (by_hidden, *by_floats) = pull_back(loss, moving, fixed, cotangent)
        for i in run.wanted:
            gradient = by_floats[floats.index(i)].astype(run.type_of_sum(arrays[i]))
            run.sums[i] = run.sums[i] + gradient if i in run.sums else gradient
        return value, by_hidden if run.wants_hidden else None

    def supports_vmap(self) -> bool:
        """False where it is known to run an op that `mx.vmap` cannot map."""
        return True

    def chunk_size(self, wanted: list[int]) -> int:
        """Tokens per chunk: all of them, unless chunks save more memory than their sums take."""
        size = self._fast_chunk_size(wanted)
        saved = (self.tokens - size) * self.classes * self.dtype.size
        return size if saved > self._bytes_for_sums(wanted) else self.tokens

    def _fast_chunk_size(self, wanted: list[int]) -> int:
        return CPU_TOKENS if mx.default_device() == mx.cpu else GPU_TOKENS

    def _bytes_for_sums(self, wanted: list[int]) -> int:
        """Beyond the gradients themselves: the sum, and a term on its way to float32."""
        return sum(8 * self.arrays[i].size for i in wanted)
