"""The objectives as their papers write them, in NumPy's float64, and their gradients."""

import numpy as np


def log_sigmoid(x):
    return np.where(x.real > 0, -np.log(1 + np.exp(-x)), x - np.log(1 + np.exp(x)))


def lower(a, b):
    return np.where(np.real(a) <= np.real(b), a, b)


def sums(values, mask):
    return np.where(mask, values, 0).sum(-1)


def means(values, mask):
    return sums(values, mask) / np.maximum(mask.sum(-1), 1)


def dpo(log_probs, reference, mask, beta=0.1, loss_type="sigmoid", label_smoothing=0.0):
    margin = np.subtract(*np.split(sums(log_probs - reference, mask), 2))
    per_token = np.subtract(*np.split(means(log_probs - reference, mask), 2))
    right, wrong, e = log_sigmoid(beta * margin), log_sigmoid(-beta * margin), label_smoothing
    return {
        "sigmoid": -right,
        "robust": (-(1 - e) * right + e * wrong) / (1 - 2 * e),
        "hinge": -lower(beta * margin - 1, 0),
        "ipo": (per_token - 1 / (2 * beta)) ** 2,
        "sigmoid_norm": -log_sigmoid(beta * per_token),
    }[loss_type]


def orpo(log_probs, mask, beta=0.1):
    a, b = np.split(means(log_probs, mask), 2)
    return -a - beta * log_sigmoid((a - np.log(1 - np.exp(a))) - (b - np.log(1 - np.exp(b))))


def simpo(log_probs, mask, beta=2.0, gamma=0.5):
    a, b = np.split(means(log_probs, mask), 2)
    return -log_sigmoid(beta * (a - b) - gamma)


def grpo(
    log_probs,
    advantages,
    mask,
    old_log_probs=None,
    reference_log_probs=None,
    beta=0.0,
    epsilon=0.2,
    epsilon_high=None,
    loss_type="dapo",
    importance_sampling_level="token",
    divisor=None,
):
    high, a = epsilon if epsilon_high is None else epsilon_high, advantages[:, None]
    log_ratio = log_probs - (log_probs.real if old_log_probs is None else old_log_probs)
    by_rows = importance_sampling_level == "sequence"
    ratio = np.exp(means(log_ratio, mask)[:, None] if by_rows else log_ratio)
    if loss_type == "cispo":
        losses = -np.minimum(ratio.real, high) * a * log_probs
    else:
        losses = -lower(ratio * a, -lower(-lower(ratio, 1 + high), epsilon - 1) * a)
    if beta:
        d = reference_log_probs - log_probs
        losses = losses + beta * (np.exp(d) - d - 1) * np.exp(log_ratio)
    if loss_type == "grpo":
        return means(losses, mask).mean()
    return sums(losses, mask).sum() / (divisor or mask.sum())


def gradient(formula, x):
    """Differentiates by a step along the imaginary axis, which a `.real` stops."""
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-30j
    return np.array([formula(x + step).imag / 1e-30 for step in steps]).reshape(x.shape)
