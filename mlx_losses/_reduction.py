"""From one loss per row to the result."""

import mlx.core as mx

from . import _core


def reduce(
    losses: mx.array, reduction: str, stream: mx.Stream, labels: mx.array | None = None
) -> mx.array:
    """A mean counts every row, or only those whose label is not ignored."""
    if reduction == "none":
        return losses
    total = _core.total(losses, stream)
    if reduction == "sum":
        return total
    if labels is None:
        count = _core.count(losses, stream)
    else:
        count = mx.greater_equal(labels, 0, stream=stream).sum(stream=stream)
    return mx.divide(total, mx.maximum(count, 1, stream=stream), stream=stream)
