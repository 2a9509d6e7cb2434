"""Each loss and its gradients in NumPy float64: the judge of the kernels and of the plain formulas.

Classes lie along the last axis. Each function takes the cotangent of its loss.
"""

from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

# A divergence may be this far off beyond its relative error.
KL_SLACK = 2e-6


class Answer(NamedTuple):
    loss: Array
    inputs_grad: Array
    targets_grad: Array | None = None


def to_numpy(x: mx.array) -> Array:
    """Exactly, and floats as float64."""
    if not mx.issubdtype(x.dtype, mx.floating):
        return np.array(x)
    return np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x, np.float64)


def _weigh(weight: Array, value: Array) -> Array:
    return np.where(weight == 0, 0, weight * value)


def _is_peak(x: Array) -> Array:
    marks: Array = np.arange(x.shape[-1]) == x.argmax(-1)[..., None]
    return marks


@np.errstate(all="ignore")
def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    # The peak's 1 stays out of the sum, so that a confident row keeps its digits.
    rest = (np.exp(shifted) - _is_peak(x)).sum(-1, keepdims=True)
    log_probs: Array = shifted - np.log1p(rest)
    return log_probs


def _through_softmax(log_probs: Array, by_log_probs: Array) -> Array:
    """The gradient of logits. It sums to 0, which gives the peak's without cancellation."""
    grad = by_log_probs - np.exp(log_probs) * by_log_probs.sum(-1, keepdims=True)
    others = grad * ~_is_peak(log_probs)
    return np.where(_is_peak(log_probs), -others.sum(-1, keepdims=True), grad)


@np.errstate(all="ignore")
def soft_cross_entropy(logits: Array, targets: Array, cotangent: Array, smoothing: float) -> Answer:
    log_q, c = log_softmax(logits), cotangent[..., None]
    p = (1 - smoothing) * targets + smoothing / logits.shape[-1]
    by_target = np.where((p == 0) & np.isinf(log_q), 0, -(1 - smoothing) * log_q)
    return Answer(-_weigh(p, log_q).sum(-1), _through_softmax(log_q, -c * p), c * by_target)


def cross_entropy(logits: Array, labels: Array, cotangent: Array, smoothing: float) -> Answer:
    classes = logits.shape[-1]
    one_hot = (labels[..., None] == np.arange(classes)).astype(np.float64)
    loss, grad, _ = soft_cross_entropy(logits, one_hot, cotangent, smoothing)
    loss = np.select([labels < 0, labels >= classes], [0, np.nan], loss)
    grad[labels < 0], grad[labels >= classes] = 0, np.nan
    return Answer(loss, grad)


@np.errstate(all="ignore")
def kl_div(inputs: Array, targets: Array, cotangent: Array, space: str, eps: float) -> Answer:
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


def _excess_over(allowed: Array, got: Array, want: Array) -> float:
    if got.shape != want.shape:
        return np.inf
    with np.errstate(all="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        errors = np.where(same, 0, np.abs(got - want) / allowed)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def loss_error(got: mx.array, want: Array, slack: float = 0) -> float:
    """The worst error, as a multiple of 1e-5 of each value plus `slack`."""
    return _excess_over(1e-5 * np.abs(want) + slack, to_numpy(got), want)


def field_error(got: mx.array, want: Array) -> float:
    """The worst error of gradients or terms, as a multiple of 1e-5 of the largest one.

    Half precision is allowed one rounding more.
    """
    allowed = 1e-5 * np.abs(want[np.isfinite(want)]).max(initial=0) + np.zeros_like(want)
    if got.dtype == mx.bfloat16:
        allowed += 2.0**-8 * np.abs(want)
    elif got.dtype == mx.float16:
        allowed += np.maximum(2.0**-11 * np.abs(want), 2.0**-25)
    return _excess_over(allowed, to_numpy(got), want)
