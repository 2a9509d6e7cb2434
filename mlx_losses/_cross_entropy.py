"""Cross-entropy on logits."""

from typing import Literal

import mlx.core as mx

from . import _core, _settings
from ._arguments import Call, StreamOrDevice
from ._labels import Targets, as_labels, read_targets
from ._reduction import reduce


def cross_entropy(
    logits: mx.array,
    targets: Targets,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Literal["none", "mean", "sum"] = "none",
    *,
    ignore_index: int | None = None,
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
        stream: The stream or device to run on.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = Call("cross_entropy", stream)
    s = call.stream
    logits = call.floats("logits", logits)
    targets = read_targets(call, targets)
    axis = call.axis(axis, logits.shape)
    call.choice("reduction", reduction, ("none", "mean", "sum"))
    smoothing = call.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing < 1:
        raise call.error(f"label_smoothing must be in [0, 1), not {label_smoothing}.")
    if logits.shape[axis] == 0:
        raise call.error(f"logits of shape {logits.shape} have no classes along axis {axis}.")

    rows = _without(logits.shape, axis)
    labels = None
    if targets.shape == rows:
        targets = labels = as_labels(call, targets, ignore_index)
    elif targets.shape != logits.shape:
        raise call.error(_explain_shapes(logits.shape, targets.shape, axis))
    elif ignore_index is not None:
        raise call.error(
            f"ignore_index needs class indices of shape {rows}, but targets of shape "
            f"{targets.shape} are probabilities. Mask rows with weights instead."
        )
    else:
        targets = mx.moveaxis(call.floats("targets", targets), axis, -1, stream=s)

    logits = mx.moveaxis(logits, axis, -1, stream=s)
    name = "soft_cross_entropy" if labels is None else "cross_entropy"
    plain = _settings.use_reference()
    losses = _core.apply(name, logits, targets, s, plain, label_smoothing=smoothing)
    if weights is not None:
        if call.array("weights", weights).shape != rows:
            raise call.error(
                f"weights must have one value per row, in shape {rows}, not {weights.shape}."
            )
        losses = mx.multiply(losses, weights, stream=s)
    return reduce(losses, reduction, s, labels)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _explain_shapes(logits: tuple[int, ...], targets: tuple[int, ...], axis: int) -> str:
    rows = _without(logits, axis)
    message = (
        f"targets of shape {targets} do not fit logits of shape {logits} with classes along "
        f"axis {axis}. Pass class indices of shape {rows} or probabilities of shape {logits}."
    )
    for other in range(len(targets)):
        if targets[other] == 1 and _without(targets, other) == rows:
            return f"{message} Drop the extra axis with targets.squeeze({other})."
    for other in range(len(logits)):
        if _without(logits, other) == targets:
            order = ", as in PyTorch's (N, C, ...) order" if other == 1 else ""
            return f"{message} If the classes are along axis {other}{order}, pass axis={other}."
    return message
