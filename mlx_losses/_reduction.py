"""From one loss per row to the result."""

import mlx.core as mx

from . import _core
from ._arguments import Call

REDUCTIONS = ("none", "mean", "sum")


def reduce(
    call: Call,
    losses: mx.array,
    weights: mx.array | None,
    reduction: str,
    labels: mx.array | None = None,
    class_weights: mx.array | None = None,
) -> mx.array:
    """A mean counts every row, or those whose label is not ignored, by their class's weight."""
    s = call.stream
    if weights is not None:
        if call.array("weights", weights).shape != losses.shape:
            raise call.error(
                f"weights must have one value per row, in shape {losses.shape}, not "
                f"{weights.shape}."
            )
        losses = mx.multiply(losses, weights, stream=s)
    if reduction == "none":
        return losses
    total = _core.total(losses, call.plain, s)
    if reduction == "sum":
        return total
    if labels is None:
        divisor = mx.maximum(_core.count(losses, total.dtype, s), 1, stream=s)
    elif class_weights is None:
        divisor = _core.count_labels(labels, call.plain or total.dtype == mx.float64, s)
    else:
        divisor = _total_weight(call, labels, class_weights.astype(total.dtype, stream=s))
    return mx.divide(total, divisor, stream=s)


def place_class_weights(
    call: Call,
    by_class: list[mx.array],
    labels: mx.array | None,
    reduction: str,
    z_loss: float,
    logits_type: mx.Dtype,
) -> tuple[list[mx.array], list[mx.array]]:
    """The class weights for the rows' losses, and those for `reduce`: one or none of each.

    A mean divides cross-entropy by the rows' total class weight, but the z-loss by their number.
    A row's loss holds both, so its class weights take on the ratio of the two divisors.
    """
    if not (by_class and z_loss and reduction == "mean") or labels is None:
        return by_class, by_class
    s, is_double = call.stream, logits_type == mx.float64
    weights = by_class[0].astype(mx.float64 if is_double else mx.float32, stream=s)
    shares = mx.divide(weights, _total_weight(call, labels, weights), stream=s)
    count = _core.count_labels(labels, call.plain or is_double, s)
    return [mx.multiply(shares, count, stream=s)], []


def _total_weight(call: Call, labels: mx.array, class_weights: mx.array) -> mx.array:
    """Infinite in place of 0, which makes the mean and its gradient 0."""
    s = call.stream
    classes = _core.count(class_weights, mx.int64, s)
    in_range = mx.logical_and(
        mx.greater_equal(labels, 0, stream=s), mx.less(labels, classes, stream=s), stream=s
    )
    own = mx.take(class_weights, mx.where(in_range, labels, 0, stream=s), stream=s)
    counted = mx.stop_gradient(mx.where(in_range, own, 0, stream=s), stream=s)
    total = _core.total(counted, call.plain, s)
    return mx.where(mx.equal(total, 0, stream=s), mx.inf, total, stream=s)
