"""Cross-entropy on logits."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import mlx.core as mx

from . import _core, _options
from ._arguments import Call, StreamOrDevice
from ._labels import Targets, as_labels, explain_shapes, read_targets, without
from ._reduction import REDUCTIONS, place_class_weights, reduce
from ._shards import Shards


def cross_entropy(
    logits: mx.array,
    targets: Targets,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Literal["none", "mean", "sum"] = "none",
    *,
    ignore_index: int | None = None,
    class_weights: mx.array | None = None,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The cross-entropy of `logits` and `targets`, in place of `mlx.nn.losses.cross_entropy`.

    Under `mx.grad`, one kernel computes the loss and its gradient.

    Args:
        logits: Unnormalized scores. `-inf` masks a class.
        targets: Class indices, in the logits' shape without `axis`; or probabilities, in the
            logits' shape. A negative index is ignored. One past the last class gives NaN;
            `check_targets` finds it.
        weights: A factor for each row, in the shape of the `"none"` result.
        axis: The axis of classes.
        label_smoothing: The share of each target to spread evenly over the classes, in [0, 1).
        reduction: `"none"`, `"sum"`, or `"mean"` over the rows that are not ignored.
        ignore_index: A class index to ignore as well.
        class_weights: A factor for each class, as in PyTorch. With class indices, `"mean"` divides
            by the total weight of the rows that are not ignored. They get no gradient.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each row. Class weights do not affect it,
            so `"mean"` averages it over the rows that are not ignored.
        logit_scale: A positive factor for the logits.
        softcap: If given, scaled logits `z` become `softcap * tanh(z / softcap)`.
        vocab_group: Its ranks hold equal, consecutive slices of the classes, and the same class
            indices and weights. Each gets the whole loss, and the gradient of its slice.
        stream: The stream or device to run on.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = Call("cross_entropy", stream)
    s = call.stream
    logits = call.floats("logits", logits)
    targets = read_targets(call, targets)
    axis = call.axis(axis, logits.shape)
    call.choice("reduction", reduction, REDUCTIONS)
    scaling = _options.Scaling.read(call, logit_scale, softcap)
    shards = Shards.read(call, vocab_group, logits.shape[axis])
    if logits.shape[axis] == 0:
        raise call.error(f"logits of shape {logits.shape} have no classes along axis {axis}.")
    by_class = _options.class_weights(
        call, class_weights, shards.classes if shards else logits.shape[axis]
    )

    rows = without(logits.shape, axis)
    labels = None
    if targets.shape == rows:
        targets = labels = as_labels(call, targets, ignore_index)
    elif targets.shape != logits.shape:
        raise call.error(explain_shapes(logits.shape, targets.shape, axis, has_axis=True))
    elif vocab_group is not None:
        raise call.error(f"vocab_group needs class indices of shape {rows}, not probabilities.")
    elif ignore_index is not None:
        raise call.error(
            f"ignore_index needs class indices of shape {rows}, but targets of shape "
            f"{targets.shape} are probabilities. Mask rows with weights instead."
        )
    else:
        targets = mx.moveaxis(call.floats("targets", targets), axis, -1, stream=s)

    logits = mx.moveaxis(logits, axis, -1, stream=s)
    loss = cross_entropy_rows(call, scaling, label_smoothing, z_loss, shards, soft=labels is None)
    in_rows, in_mean = place_class_weights(call, by_class, labels, reduction, z_loss, logits.dtype)
    return reduce(call, loss(logits, targets, *in_rows), weights, reduction, labels, *in_mean)


def cross_entropy_rows(
    call: Call,
    scaling: _options.Scaling,
    label_smoothing: float,
    z_loss: float,
    shards: Shards | None = None,
    soft: bool = False,
) -> Callable[..., mx.array]:
    """Each row's loss, as a function of logits, targets and perhaps class weights."""
    smoothing = _options.label_smoothing(call, label_smoothing)
    z_loss = _options.non_negative(call, "z_loss", z_loss)
    if shards:
        return partial(shards.cross_entropy, call, scaling, smoothing, z_loss)
    name = "soft_cross_entropy" if soft else "cross_entropy"
    options = _core.Options(inputs=scaling.side(), label_smoothing=smoothing, z_loss=z_loss)
    return lambda *operands: call.apply(name, list(operands), options)
