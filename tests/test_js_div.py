import mlx.core as mx
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judge import (
    AWKWARD_CLASSES,
    FLOATS,
    LAYOUTS,
    SPACES,
    in_space,
    judge_js_div,
    laid_out,
    needs_float64_exp,
    normal,
    pair,
)

import mlx_losses as ml
from mlx_losses._accuracy import to_numpy


@pytest.mark.parametrize("classes", AWKWARD_CLASSES[1:])
def test_logits_match_float64(back_end, classes):
    judge_js_div(back_end, *pair((2, classes), "logits"), "logits")


@given(
    rows=st.lists(st.integers(1, 4), max_size=2).map(tuple),
    classes=st.integers(3, 300),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    layout=st.sampled_from(LAYOUTS),
    beta=st.sampled_from([0.1, 0.5, 0.9]),
    temperature=st.sampled_from([1, 0.7, 4]),
    seed=st.integers(0, 99),
)
def test_random_logits(back_end, rows, classes, dtypes, layout, beta, temperature, seed):
    operands = (laid_out(x, layout) for x in pair((*rows, classes), "logits", dtypes, 2, seed))
    judge_js_div(back_end, *operands, "logits", beta=beta, temperature=temperature)


@pytest.mark.parametrize("beta", [0.1, 0.5])
@pytest.mark.parametrize("reduction", ["none", "elementwise"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("space", SPACES)
def test_every_space(device, space, dtype, reduction, beta):
    judge_js_div(device, *pair((2, 1025), space, (dtype, dtype)), space, reduction, beta=beta)


@pytest.mark.parametrize("beta", [1e-5, 1 - 1e-5])
def test_beta_near_its_ends(back_end, beta):
    loss, _ = judge_js_div(back_end, *pair((2, 500), "logits"), "logits", beta=beta)
    assert loss.min() > 1e-5


@pytest.mark.parametrize("space", SPACES)
def test_beta_at_its_ends_jumps_to_kl(device, space):
    inputs, targets = pair((2, 50), space)
    eps = 0 if space == "probs" else None
    for beta, operands in [(0, (inputs, targets)), (1, (targets, inputs))]:
        got = ml.js_div(inputs, targets, space=space, beta=beta)
        assert mx.array_equal(got, ml.kl_div(*operands, space=space, eps=eps))


def test_rows_long_enough_to_be_cut(device):
    judge_js_div(device, *pair((1, 2**19 + 4099), "logits"), "logits", beta=0.3)


@pytest.mark.parametrize("space", SPACES)
def test_either_side_may_mask_a_class(back_end, space):
    inputs, targets = pair((2, 100), "logits")
    inputs[:, :40] = targets[:, 20:60] = -mx.inf
    loss, grads = judge_js_div(back_end, in_space(inputs, space), in_space(targets, space), space)
    assert all(mx.isfinite(x).all() for x in (loss, *grads))


def test_probabilities_that_underflow(back_end):
    inputs = mx.concatenate([mx.zeros(2), mx.linspace(-110, -80, 200)])
    targets = mx.concatenate([mx.array([1, -1]), mx.linspace(-300, -80, 200)])
    judge_js_div(back_end, inputs, targets, "logits", beta=0.9)


@pytest.mark.parametrize("inputs", [[12.0, 0, 1], [0.0, 9, 1]], ids=["agreeing", "disagreeing"])
def test_confident_rows_keep_their_digits(back_end, inputs):
    judge_js_div(back_end, mx.array([inputs]), mx.array([[15.0, 1, 0]]), "logits")


def test_close_distributions(back_end):
    logits = normal((2, 5000))
    judge_js_div(back_end, logits, logits + normal((2, 5000), 0.05, seed=1), "logits")


@pytest.mark.parametrize("space", SPACES)
@needs_float64_exp
def test_float64(cpu, space):
    operands = [x.astype(mx.float64) for x in pair((3, 33), space)]
    loss, grads = mx.vjp(
        lambda x, t: ml.js_div(x, t, space=space, beta=0.2), operands, [mx.ones(3)]
    )
    want = oracle.js_div(*map(to_numpy, operands), np.ones(3), space, 0.2)
    for got, expected in zip(loss + grads, want, strict=True):
        np.testing.assert_allclose(to_numpy(got), expected, rtol=1e-11, atol=1e-14)
