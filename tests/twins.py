"""Each loss beside the same loss in ordinary MLX ops, as a function of a tiny linear model."""

import mlx.core as mx
import numpy as np
from judge import labels, normal
from mlx.utils import tree_flatten

import mlx_losses as ml

ROWS, WIDTH, CLASSES = 6, 4, 8


def model():
    """Hidden states, a head, and a weight for each row."""
    arrays = (
        normal((ROWS, WIDTH), 1),
        normal((CLASSES, WIDTH), 1, seed=1),
        mx.linspace(0.5, 1, ROWS),
    )
    mx.eval(arrays)
    return arrays


def log_softmax(x):
    return x - mx.logsumexp(x, -1, keepdims=True)


def _cross_entropy(smoothing):
    def ours(h, w):
        return ml.cross_entropy(h @ w.T, labels((ROWS,), CLASSES), label_smoothing=smoothing)

    def stock(h, w):
        one_hot = labels((ROWS, 1), CLASSES) == mx.arange(CLASSES)
        return -(((1 - smoothing) * one_hot + smoothing / CLASSES) * log_softmax(h @ w.T)).sum(-1)

    return ours, stock


def _kl_div(space, reduction):
    def logits(h, w):  # Both sides are trained.
        return h @ w.T, mx.sin(h) @ w.T

    def ours(h, w):
        pair = logits(h, w)
        if space != "logits":
            pair = [mx.exp(log_softmax(x)) if space == "probs" else log_softmax(x) for x in pair]
        loss = ml.kl_div(
            *pair, reduction=reduction, space=space, eps=0 if space == "probs" else None
        )
        return loss.sum(-1) if reduction == "elementwise" else loss

    def stock(h, w):
        log_q, log_p = map(log_softmax, logits(h, w))
        return (mx.exp(log_p) * (log_p - log_q)).sum(-1)

    return ours, stock


TWINS = {
    "cross_entropy": _cross_entropy(0.0),
    "smoothed": _cross_entropy(0.1),
    "kl_logits": _kl_div("logits", "none"),
    "kl_log_probs": _kl_div("log_probs", "none"),
    "kl_probs_elementwise": _kl_div("probs", "elementwise"),
}


def assert_same_trees(got, want, tolerance=1e-4):
    """Nested derivatives amplify float32 rounding, in both twins."""
    got, want = tree_flatten(got), tree_flatten(want)
    for (path, a), (_, b) in zip(got, want, strict=True):
        a, b = np.array(a), np.array(b)
        assert a.shape == b.shape, path
        assert np.isfinite(b).all(), path
        assert np.abs(a - b).max() <= tolerance * max(np.abs(b).max(), 0.1), path
