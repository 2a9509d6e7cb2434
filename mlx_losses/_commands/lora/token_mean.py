"""`--token-mean`: every token of an update weighs alike.

mlx-lm averages the gradients of each batch's mean, over the accumulated batches and the ranks. That
gives the tokens of a short batch more weight. A factor for each batch's gradient undoes it.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlx.core as mx

from ..._arguments.call import Call
from ..._lm.batches import counted_targets

Batch = tuple[Any, ...]


def with_token_weights(
    batches: Iterator[Batch], accumulated: int, counts_pad: bool
) -> Iterator[tuple[Batch, mx.array]]:
    """Yields each batch with its tokens over the average of the `accumulated` that it is among."""
    call, ranks = Call("lora"), mx.distributed.init().size()
    while update := list(islice(batches, accumulated)):
        counts = mx.stack([counted_targets(call, b[0], b[1], counts_pad).sum() for b in update])
        total = mx.distributed.all_sum(counts.sum(), stream=mx.Device(mx.cpu))
        # Now, since every rank must take part in the sum at the same point.
        mx.eval(weights := counts * (accumulated * ranks) / mx.maximum(total, 1))
        yield from zip(update, weights, strict=True)


def scale_gradient(loss: mx.array, weight: mx.array) -> mx.array:
    """Multiplies the gradient by `weight`. The value, which mlx-lm reports, stays the same."""
    return weight * loss + (1 - weight) * mx.stop_gradient(loss)
