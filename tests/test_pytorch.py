"""PyTorch in float64 is the second judge, of the kernels and of the NumPy formulas."""

import mlx.core as mx
import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from judge import AWKWARD_CLASSES, FLOATS, SPACES, cotangent_for, in_space, normal

import mlx_losses as ml
from mlx_losses._accuracy import KL_SLACK, field_error, loss_error, to_numpy


def in_torch(function, operands, cotangent):
    tensors = [torch.tensor(to_numpy(x), requires_grad=True) for x in operands]
    loss = function(*tensors)
    grads = torch.autograd.grad(loss, tensors, torch.tensor(to_numpy(cotangent)))
    return [result.detach().numpy() for result in (loss, *grads)]


def torch_kl_terms(inputs, targets, space):
    if space == "probs":
        return targets * (torch.log(targets + 1e-4) - torch.log(inputs + 1e-4))
    if space == "logits":
        inputs, targets = inputs.log_softmax(-1), targets.log_softmax(-1)
    return F.kl_div(inputs, targets, reduction="none", log_target=True)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", AWKWARD_CLASSES[1:])
def test_cross_entropy(device, classes, dtype, reduction):
    logits = normal((2, classes, 3), dtype=dtype)  # PyTorch's order.
    targets = np.array([[0, -100, classes - 1], [classes // 2, 0, -100]])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    cotangent = cotangent_for((2, 3) if reduction == "none" else ())
    want = in_torch(
        lambda x: F.cross_entropy(x, torch.tensor(targets), **options), [logits], cotangent
    )
    (loss,), (grad,) = mx.vjp(
        lambda x: ml.cross_entropy(x, targets, axis=1, **options), [logits], [cotangent]
    )
    assert loss_error(loss, want[0]) <= 1
    assert field_error(grad, want[1]) <= 1
    device.assert_ran(with_gradients=1)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", AWKWARD_CLASSES)
def test_kl_div_mean_is_batchmean(device, classes, dtype, space):
    operands = [in_space(normal((3, classes), seed=seed), space, dtype) for seed in (0, 1)]
    eps = 1e-4 if space == "probs" else None
    want = in_torch(lambda x, t: torch_kl_terms(x, t, space).sum() / 3, operands, mx.array(1.0))
    loss, grads = mx.value_and_grad(
        lambda x, t: ml.kl_div(x, t, reduction="mean", space=space, eps=eps), (0, 1)
    )(*operands)
    assert loss_error(loss, want[0], KL_SLACK) <= 1
    assert field_error(grads[0], want[1]) <= 1
    assert field_error(grads[1], want[2]) <= 1
    device.assert_ran(with_gradients=1)


def assert_same(answer, want):
    for got, expected in zip(answer, want, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_numpy_cross_entropy_agrees():
    operands, cotangent = [normal((3, 33)), abs(normal((3, 33), seed=1))], cotangent_for((3,))
    want = in_torch(
        lambda x, t: F.cross_entropy(x, t, reduction="none", label_smoothing=0.1),
        operands,
        cotangent,
    )
    assert_same(oracle.soft_cross_entropy(*map(to_numpy, (*operands, cotangent)), 0.1), want)


@pytest.mark.parametrize("space", SPACES)
def test_numpy_kl_terms_agree(space):
    operands = [in_space(normal((3, 33), seed=seed), space) for seed in (0, 1)]
    cotangent = cotangent_for((3, 33))
    want = in_torch(lambda x, t: torch_kl_terms(x, t, space), operands, cotangent)
    assert_same(oracle.kl_div(*map(to_numpy, (*operands, cotangent)), space, 1e-4), want)
