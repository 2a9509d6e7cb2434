"""Runs a loss with its gradients, and holds the result to float64."""

import mlx.core as mx
import numpy as np
import oracle

import mlx_losses as ml
from mlx_losses import _core
from mlx_losses._accuracy import KL_SLACK, field_error, loss_error, to_numpy

FLOATS = [mx.float32, mx.float16, mx.bfloat16]
AWKWARD_CLASSES = [1, 2, 31, 33, 1025, 50257]
SPACES = ["log_probs", "probs", "logits"]


def normal(shape, scale=3.0, dtype=mx.float32, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * scale
    return mx.array(values).astype(dtype)


def labels(shape, classes, seed=0):
    return mx.array(np.random.default_rng(seed).integers(0, classes, shape, np.int32))


def in_space(logits, space, dtype=mx.float32):
    """The distributions of `logits`, as `space` holds them."""
    if space == "logits":
        return logits.astype(dtype)
    log_probs = oracle.log_softmax(to_numpy(logits))
    return mx.array(np.exp(log_probs) if space == "probs" else log_probs).astype(dtype)


def cotangent_for(shape):
    """Uneven, and of both signs."""
    return normal(shape, 1.0, seed=7) + 0.5


def judge_cross_entropy(back_end, logits, targets, smoothing=0.0):
    def loss_of(x):
        return ml.cross_entropy(x, targets, label_smoothing=smoothing)

    _core.take_kernel_counts()
    cotangent = cotangent_for(targets.shape)
    want = oracle.cross_entropy(*map(to_numpy, (logits, targets, cotangent)), smoothing)
    (loss,), (grad,) = mx.vjp(loss_of, [logits], [cotangent])
    assert (loss.dtype, grad.dtype) == (mx.float32, logits.dtype)
    assert loss_error(loss, want.loss) <= 1
    assert field_error(grad, want.inputs_grad) <= 1
    assert loss_error(loss_of(logits), want.loss) <= 1
    back_end.assert_ran(loss_only=1, with_gradients=1)
    return loss, grad


def judge_kl_div(back_end, inputs, targets, space, reduction="none", eps=None):
    def loss_of(x, t):
        return ml.kl_div(x, t, reduction=reduction, space=space, eps=eps)

    def error_of(loss):
        return (
            field_error(loss, want.loss) if elementwise else loss_error(loss, want.loss, KL_SLACK)
        )

    elementwise = reduction == "elementwise"
    _core.take_kernel_counts()
    cotangent = cotangent_for(inputs.shape if elementwise else inputs.shape[:-1])
    arrays = map(to_numpy, (inputs, targets, cotangent))
    want = oracle.kl_div(*arrays, space, 1e-10 if eps is None else eps)

    (loss,), both = mx.vjp(loss_of, [inputs, targets], [cotangent])
    _, (inputs_alone,) = mx.vjp(lambda x: loss_of(x, targets), [inputs], [cotangent])
    _, (targets_alone,) = mx.vjp(lambda t: loss_of(inputs, t), [targets], [cotangent])
    assert [a.dtype for a in (loss, *both)] == [mx.float32, inputs.dtype, targets.dtype]
    assert error_of(loss) <= 1
    assert error_of(loss_of(inputs, targets)) <= 1
    for grad in (both[0], inputs_alone):
        assert field_error(grad, want.inputs_grad) <= 1
    for grad in (both[1], targets_alone):
        assert field_error(grad, want.targets_grad) <= 1
    if elementwise and space == "logits":
        back_end.assert_ran()
    else:
        back_end.assert_ran(loss_only=1, with_gradients=3)
    return loss, both
