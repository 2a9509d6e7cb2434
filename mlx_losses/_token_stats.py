"""What accuracy, DPO and GRPO need to know about each token."""

from dataclasses import dataclass

import mlx.core as mx

from . import _core, _options
from ._arguments import Call, StreamOrDevice
from ._columns import split_columns
from ._labels import Targets, as_labels, explain_shapes, read_targets

# The kernel hands the prediction over as a float32.
_MOST_CLASSES = 2**24


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenStats:
    """One value per row in each field. Read them by name: more may come.

    An ignored row has zeros, and the prediction -1.

    Attributes:
        log_prob: The log-probability of the target.
        entropy: The entropy of the softmax, in nats.
        logsumexp: The logarithm of the softmax's denominator.
        prediction: The first class with the largest logit, in int32.
    """

    log_prob: mx.array
    entropy: mx.array
    logsumexp: mx.array
    prediction: mx.array


def token_stats(
    logits: mx.array,
    targets: Targets,
    *,
    ignore_index: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    stream: StreamOrDevice = None,
) -> TokenStats:
    """Each row's log-probability of its target, entropy, log-sum-exp and arg-max, from one pass.

    The first three are differentiable.

    Args:
        logits: Unnormalized scores, with the classes along the last axis. `-inf` masks a class.
        targets: Class indices, in the logits' shape without that axis. A negative one is ignored.
        ignore_index: A class index to ignore as well.
        logit_scale: A positive factor for the logits.
        softcap: If given, scaled logits `z` become `softcap * tanh(z / softcap)`.
        stream: The stream or device to run on.
    """
    call = Call("token_stats", stream)
    logits = call.floats("logits", logits)
    targets = read_targets(call, targets)
    axis = call.axis(-1, logits.shape)
    check_class_count(call, logits.shape[axis])
    if targets.shape != logits.shape[:axis]:
        raise call.error(explain_shapes(logits.shape, targets.shape, axis, has_axis=False))
    side = _options.Scaling.read(call, logit_scale, softcap).side()
    operands = [logits, as_labels(call, targets, ignore_index)]
    return from_columns(call, call.apply("token_stats", operands, _core.Options(inputs=side)))


def check_class_count(call: Call, classes: int) -> None:
    if not 1 <= classes <= _MOST_CLASSES:
        raise call.error(f"There must be 1 to {_MOST_CLASSES} classes, not {classes}.")


def from_columns(call: Call, columns: mx.array) -> TokenStats:
    """The kernel's result has the fields along its last axis, in the order of `Stat`."""
    s = call.stream
    log_prob, entropy, logsumexp, prediction = split_columns(call, columns)
    return TokenStats(
        log_prob=log_prob,
        entropy=entropy,
        logsumexp=logsumexp,
        prediction=mx.stop_gradient(prediction, stream=s).astype(mx.int32, stream=s),
    )
