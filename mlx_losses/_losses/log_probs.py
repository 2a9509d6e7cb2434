"""The log-probabilities of some classes in each row."""

import mlx.core as mx

from .. import _core
from .._arguments import options
from .._arguments.call import Call, StreamOrDevice
from .._arguments.labels import mask_as_labels, read_class_lists
from .._arguments.scaling import Scaling
from .._chunked.rows import map_rows
from .._lazy.logits import LazyLogits, fuse_scaling, read_logits


def log_probs(
    logits: mx.array | LazyLogits,
    classes: mx.array,
    *,
    mask: mx.array | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Computes each row's log-probabilities of K classes: `z[classes] - logsumexp(z)`.

    Paper: the softmax in one pass, Milakov and Gimelshein, arXiv:1805.02867.

    Under `mx.grad`, one kernel computes them and the gradient.

    Args:
        logits: Unnormalized scores, as an array or from `lazy`, with the classes along the last
            axis. `-inf` masks a class.
        classes: Integers of shape `(..., K)`. A class may repeat. A negative one is padding, and
            gives 0. One past the last class gives NaN.
        mask: As in `kl_div`: booleans that mark the rows that count. The others give zeros.
        logit_scale: A positive factor for the logits.
        softcap: If given, scaled logits `z` become `softcap * tanh(z / softcap)`.
        stream: The stream or device to run on.

    Returns:
        An array in the shape of `classes`, in float32, or in float64 for float64 logits.
    """
    call = Call("log_probs", stream)
    s, scores = call.stream, read_logits(call, "logits", logits)
    listed = read_class_lists(call, "classes", classes, scores.shape)
    counted = options.mask(call, mask, scores.shape[:-1])
    labels = None if counted is None else mask_as_labels(call, counted)
    scores, scaling = fuse_scaling(scores, Scaling.read(call, logit_scale, softcap))
    chosen = _core.Options(inputs_scaling=scaling)

    def row_loss(x: mx.array, own: mx.array, labels: mx.array | None = None) -> list[mx.array]:
        mask = None if labels is None else mx.greater_equal(labels, 0, stream=s)
        order = mx.argsort(own, -1, stream=s)
        return [
            call.apply("log_probs", chosen, inputs=x, top_indices=own, top_order=order, mask=mask)
        ]

    steepness = scaling.logit_scale * classes.shape[-1]
    return map_rows(call, row_loss, [scores], labels, per_token=[listed], steepness=steepness)[0]
