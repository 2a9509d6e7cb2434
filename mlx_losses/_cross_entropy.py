"""Cross-entropy on logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import mlx.core as mx

from . import _core, _options
from ._arguments import Call, StreamOrDevice
from ._labels import Targets, as_labels, explain_shapes, read_targets, without
from ._linear.lazy import LazyLogits, Logits, Source, check_last_axis, fuse_scaling, read_logits
from ._linear.rows import by_rows
from ._reduction import REDUCTIONS, place_class_weights, reduce
from ._shards import Shards

# Ranks exchange once per chunk, so their chunks must not depend on their machines.
_SHARDED_CHUNK_SIZE = 1024


def cross_entropy(
    logits: mx.array | LazyLogits,
    targets: Targets | LazyLogits,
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
        logits: Unnormalized scores, as an array or from `lazy`. `-inf` masks a class.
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
    scores = read_logits(call, "logits", logits)
    is_lazy = isinstance(targets, LazyLogits)
    given = read_logits(call, "targets", targets) if is_lazy else read_targets(call, targets)
    axis = call.axis(axis, scores.shape)
    check_last_axis(call, [scores, given], [axis], scores.shape)
    scaling = _options.Scaling.read(call, logit_scale, softcap)
    shards = Shards.read(call, vocab_group, scores.shape[axis])
    if scores.shape[axis] == 0:
        raise call.error(f"logits of shape {scores.shape} have no classes along axis {axis}.")

    rows = without(scores.shape, axis)
    if given.shape == rows and isinstance(given, mx.array):
        given = as_labels(call, given, ignore_index)
    elif given.shape != scores.shape:
        raise call.error(explain_shapes(scores.shape, given.shape, axis, has_axis=True))
    elif vocab_group is not None:
        raise call.error(f"vocab_group needs class indices of shape {rows}, not probabilities.")
    elif ignore_index is not None:
        raise call.error(
            f"ignore_index needs class indices of shape {rows}, but targets of shape "
            f"{given.shape} are probabilities. Mask rows with weights instead."
        )
    elif isinstance(given, mx.array):
        given = mx.moveaxis(call.floats("targets", given), axis, -1, stream=s)
    if isinstance(scores, mx.array):
        scores = mx.moveaxis(scores, axis, -1, stream=s)
    options = weights, label_smoothing, reduction, class_weights, z_loss
    return cross_entropy_of(call, scores, given, scaling, shards, *options)


def cross_entropy_of(
    call: Call,
    logits: Logits,
    targets: Logits,
    scaling: _options.Scaling,
    shards: Shards | None,
    weights: mx.array | None,
    label_smoothing: float,
    reduction: str,
    class_weights: mx.array | None,
    z_loss: float,
) -> mx.array:
    """The classes are along the last axis, and the targets are labels or probabilities."""
    call.choice("reduction", reduction, REDUCTIONS)
    labels = targets if isinstance(targets, mx.array) and targets.dtype == mx.int64 else None
    classes = shards.classes if shards else logits.shape[-1]
    by_class = _options.class_weights(call, class_weights, classes)
    logits, scaling = fuse_scaling(logits, scaling)
    if shards and isinstance(logits, Source) and logits.hints.chunk_size is None:
        logits = replace(logits, hints=replace(logits.hints, chunk_size=_SHARDED_CHUNK_SIZE))
    loss = cross_entropy_rows(call, scaling, label_smoothing, z_loss, shards, soft=labels is None)
    in_rows, in_mean = place_class_weights(call, by_class, labels, reduction, z_loss, logits.dtype)
    sides = [logits, targets] if labels is None else [logits]
    (losses,) = by_rows(call, lambda *operands: [loss(*operands)], sides, labels, in_rows)
    return reduce(call, losses, weights, reduction, labels, *in_mean)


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
