"""Each loss and its gradients in NumPy float64: the judge of the kernels and of the plain formulas.

Classes lie along the last axis. Each function takes the cotangent of its loss.
"""

from collections import namedtuple

import numpy as np

Answer = namedtuple("Answer", "loss inputs_grad targets_grad", defaults=[None])


def _weigh(weight, value):
    return np.where(weight == 0, 0, weight * value)


def _is_peak(x):
    return np.arange(x.shape[-1]) == x.argmax(-1)[..., None]


@np.errstate(all="ignore")
def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    # The peak's 1 stays out of the sum, so that a confident row keeps its digits.
    rest = (np.exp(shifted) - _is_peak(x)).sum(-1, keepdims=True)
    return shifted - np.log1p(rest)


def _through_softmax(log_probs, by_log_probs):
    """The gradient of logits. It sums to 0, which gives the peak's without cancellation."""
    grad = by_log_probs - np.exp(log_probs) * by_log_probs.sum(-1, keepdims=True)
    others = grad * ~_is_peak(log_probs)
    return np.where(_is_peak(log_probs), -others.sum(-1, keepdims=True), grad)


@np.errstate(all="ignore")
def soft_cross_entropy(logits, targets, cotangent, smoothing):
    log_q, c = log_softmax(logits), cotangent[..., None]
    p = (1 - smoothing) * targets + smoothing / logits.shape[-1]
    by_target = np.where((p == 0) & np.isinf(log_q), 0, -(1 - smoothing) * log_q)
    return Answer(-_weigh(p, log_q).sum(-1), _through_softmax(log_q, -c * p), c * by_target)


def cross_entropy(logits, labels, cotangent, smoothing):
    classes = logits.shape[-1]
    one_hot = (labels[..., None] == np.arange(classes)).astype(np.float64)
    loss, grad, _ = soft_cross_entropy(logits, one_hot, cotangent, smoothing)
    loss = np.select([labels < 0, labels >= classes], [0, np.nan], loss)
    grad[labels < 0], grad[labels >= classes] = 0, np.nan
    return Answer(loss, grad)


@np.errstate(all="ignore")
def kl_div(inputs, targets, cotangent, space, eps):
    """Element-wise if the cotangent is."""
    elementwise = cotangent.shape == inputs.shape
    c = cotangent if elementwise else cotangent[..., None]
    if space == "probs":
        p, gap = targets, np.log(targets + eps) - np.log(inputs + eps)
        by_input = -c * _weigh(p, 1 / (inputs + eps))
        by_target = c * np.where((p == 0) & ~np.isfinite(gap), 0, gap + _weigh(p, 1 / (p + eps)))
    else:
        log_q, log_p = (log_softmax(x) if space == "logits" else x for x in (inputs, targets))
        p, gap = np.exp(log_p), log_p - log_q
        by_input, by_target = -c * p, c * _weigh(p, gap + 1)
        if space == "logits":
            by_input = _through_softmax(log_q, by_input)
            by_target = _through_softmax(log_p, by_target)
    terms = _weigh(p, gap)
    return Answer(terms if elementwise else terms.sum(-1), by_input, by_target)
