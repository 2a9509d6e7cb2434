"""Each loss beside the same loss in ordinary MLX ops, as a function of a tiny linear model."""

import mlx.core as mx
import mlx.nn as nn

import mlx_losses as ml

from support.arrays import labels, log_softmax, normal, top_k

ROWS, WIDTH, CLASSES = 6, 4, 8


def model():
    """Makes hidden states, a head, and a weight for each row."""
    arrays = (
        normal((ROWS, WIDTH), 1),
        normal((CLASSES, WIDTH), 1, seed=1),
        mx.linspace(0.5, 1, ROWS),
    )
    mx.eval(arrays)
    return arrays


def _cross_entropy():
    def ours(h, w):
        return ml.cross_entropy(h @ w.T, labels((ROWS,), CLASSES))

    def stock(h, w):
        one_hot = labels((ROWS, 1), CLASSES) == mx.arange(CLASSES)
        return -(one_hot * log_softmax(h @ w.T)).sum(-1)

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


CLASS_WEIGHTS = mx.array([0.5, 1, 2, 1, 0.25, 1, 3, 1])


def _with_every_option(soft):
    def targets(h, w):
        return mx.sigmoid(mx.sin(h) @ w.T) / 4 if soft else labels((ROWS,), CLASSES)

    def ours(h, w):
        options = {"class_weights": CLASS_WEIGHTS, "z_loss": 0.1, "logit_scale": 0.7, "softcap": 3}
        return ml.cross_entropy(h @ w.T, targets(h, w), label_smoothing=0.1, **options)

    def stock(h, w):
        z, t = 3 * mx.tanh(h @ w.T * 0.7 / 3), targets(h, w)
        t = t if soft else t[:, None] == mx.arange(CLASSES)
        mass = CLASS_WEIGHTS * (0.9 * t + 0.1 / CLASSES)
        return -(mass * log_softmax(z)).sum(-1) + 0.1 * mx.logsumexp(z, -1) ** 2

    return ours, stock


def _token_stats():
    def ours(h, w):
        stats = ml.token_stats(h @ w.T, labels((ROWS,), CLASSES))
        return stats.entropy - stats.log_prob + stats.logsumexp / 4

    def stock(h, w):
        log_q, one_hot = log_softmax(h @ w.T), labels((ROWS, 1), CLASSES) == mx.arange(CLASSES)
        return -((mx.exp(log_q) + one_hot) * log_q).sum(-1) + mx.logsumexp(h @ w.T, -1) / 4

    return ours, stock


def _js_div():
    def ours(h, w):
        return ml.js_div(h @ w.T, mx.sin(h) @ w.T, space="logits", beta=0.3, temperature=0.5)

    def stock(h, w):
        q, p = (mx.exp(log_softmax(2 * x @ w.T)) for x in (h, mx.sin(h)))
        m = 0.3 * p + 0.7 * q
        return (0.3 * p * mx.log(p / m) + 0.7 * q * mx.log(q / m)).sum(-1)

    return ours, stock


def _top_k_kl_div(through):
    indices, log_probs = top_k((ROWS, CLASSES), 3, scale=1)

    def ours(h, w):
        return ml.top_k_kl_div(
            through(h @ w.T), indices, log_probs, temperature=2, teacher_temperature=2
        )

    def stock(h, w):
        one_hots = indices[..., None] == mx.arange(CLASSES)
        log_q = (one_hots * log_softmax(h @ w.T / 2)[:, None]).sum(-1)
        p_rest, q_rest = (1 - mx.exp(logs).sum(-1) for logs in (log_probs, log_q))
        return (mx.exp(log_probs) * (log_probs - log_q)).sum(-1) + p_rest * mx.log(p_rest / q_rest)

    return ours, stock


def _linear(chunk_size):
    def ours(h, w):
        return ml.linear_cross_entropy(h, w, labels((ROWS,), CLASSES), chunk_size=chunk_size)

    return ours, _cross_entropy()[1]


def _linear_with_a_bias():
    def ours(h, w):
        head = ml.Head(w, bias=w[:, 0])
        return ml.linear_cross_entropy(h, head, labels((ROWS,), CLASSES), chunk_size=2)

    def stock(h, w):
        one_hot = labels((ROWS, 1), CLASSES) == mx.arange(CLASSES)
        return -(one_hot * log_softmax(h @ w.T + w[:, 0])).sum(-1)

    return ours, stock


class _Projection(nn.Module):
    """A head that is none of MLX's own layers."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def __call__(self, h):
        return h @ self.weight.T


def _linear_token_stats():
    def ours(h, w):
        stats = ml.linear_token_stats(h, _Projection(w), labels((ROWS,), CLASSES), chunk_size=3)
        return stats.entropy - stats.log_prob + stats.logsumexp / 4

    return ours, _token_stats()[1]


def _linear_divergence(function, beta):
    def ours(h, w):
        return function(h, w, mx.sin(h), w, chunk_size=3)

    def stock(h, w):
        log_q, log_p = log_softmax(h @ w.T), mx.stop_gradient(log_softmax(mx.sin(h) @ w.T))
        q, p = mx.exp(log_q), mx.exp(log_p)
        if not beta:
            return (p * (log_p - log_q)).sum(-1)
        log_m = mx.log(beta * p + (1 - beta) * q)
        return (beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m)).sum(-1)

    return ours, stock


COUNTED = mx.array([True, False, True, True, False, True])


def _lazy_with_steps():
    def logits(h, w):
        return (3 * mx.tanh(h @ w.T / 3) / (1 + h[:, :1] ** 2))[::-1] + w[:, 1]

    def ours(h, w):
        targets = mx.where(COUNTED, labels((ROWS,), CLASSES), -1)
        return ml.cross_entropy(ml.lazy(logits(h, w), chunk_size=2), targets)

    def stock(h, w):
        one_hot = labels((ROWS, 1), CLASSES) == mx.arange(CLASSES)
        return -(one_hot * log_softmax(logits(h, w))).sum(-1) * COUNTED

    return ours, stock


def _masked_kl_div(through):
    def ours(h, w):
        return ml.kl_div(through(h @ w.T), through(mx.sin(h) @ w.T), space="logits", mask=COUNTED)

    return ours, lambda h, w: _kl_div("logits", "none")[1](h, w) * COUNTED


# Kept apart, since each takes a kernel per chunk.
CHUNKED_PAIRS = {
    "one chunk": _linear(None),
    "three chunks": _linear(2),
    "a bias": _linear_with_a_bias(),
    "token_stats of a module": _linear_token_stats(),
    "kl_div": _linear_divergence(ml.linear_kl_div, 0),
    "js_div": _linear_divergence(ml.linear_js_div, 0.5),
    "lazy, with steps": _lazy_with_steps(),
    "lazy top-k": _top_k_kl_div(lambda logits: ml.lazy(logits, chunk_size=2)),
    "lazy on both sides": _masked_kl_div(lambda logits: ml.lazy(logits, chunk_size=2)),
}

PAIRS = {
    "cross_entropy": _cross_entropy(),
    "every_option": _with_every_option(soft=False),
    "soft_targets": _with_every_option(soft=True),
    "token_stats": _token_stats(),
    "js_logits": _js_div(),
    "kl_logits": _kl_div("logits", "none"),
    "kl_masked": _masked_kl_div(lambda logits: logits),
    "top_k": _top_k_kl_div(lambda logits: logits),
    "kl_log_probs": _kl_div("log_probs", "none"),
    "kl_probs_elementwise": _kl_div("probs", "elementwise"),
}
