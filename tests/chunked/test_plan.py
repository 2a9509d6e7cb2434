"""The plan of a pass, for a GPU too. A CPU can follow a GPU's plan."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_losses as ml
from mlx_losses import _blas
from mlx_losses._accuracy import to_numpy
from mlx_losses._chunked import driver
from mlx_losses._chunked.plan import MOST_STEPS, Job, plan_pass
from mlx_losses._lazy.nodes import Matmul, PerToken, Shared

from support.arrays import labels, normal


def planned(tokens, dtype, is_trained, on_cpu, chunk_size=None, width=4096, classes=128256):
    weight = Shared(mx.zeros((classes, width), dtype))
    matmul = Matmul(classes, dtype, inputs=(PerToken(mx.zeros((tokens, width), dtype)), weight))
    plan = plan_pass(Job([matmul], tokens, tokens, chunk_size, on_cpu), [weight] * is_trained)
    return plan, plan.matmuls[matmul]


@pytest.mark.parametrize(
    "dtype, is_trained, on_cpu, most",
    [
        (mx.bfloat16, False, False, 1024),
        (mx.float32, True, False, 5120),
        (mx.bfloat16, True, False, 12288),
        (mx.float32, False, True, 512),
        (mx.float32, True, True, 1536),
    ],
    ids=str,
)
def test_one_chunk_holds_as_many_tokens_as_the_manual_says(dtype, is_trained, on_cpu, most):
    assert len(planned(most, dtype, is_trained, on_cpu)[0].chunks) == 1
    assert len(planned(most + 1, dtype, is_trained, on_cpu)[0].chunks) > 1


def test_a_gpu_adds_a_trained_head_by_tiles_and_never_converts():
    plan, matmul = planned(32768, mx.bfloat16, is_trained=True, on_cpu=False)
    assert plan.sums_in_float32 and matmul.backward_by_tiles and not matmul.converts
    assert not planned(32768, mx.bfloat16, is_trained=False, on_cpu=False)[1].backward_by_tiles


@pytest.mark.parametrize("blas", ["a fast one", None])
def test_the_cpu_converts_only_with_a_fast_blas(monkeypatch, blas):
    monkeypatch.setattr(_blas, "name", lambda: blas)
    assert planned(512, mx.bfloat16, is_trained=False, on_cpu=True)[1].converts == bool(blas)


@pytest.mark.parametrize("tokens, chunk_size", [(7, 3), (1000, 1), (3000, 1), (10**6, None)])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_chunks_and_tiles_cover_everything_in_few_steps(tokens, chunk_size, on_cpu):
    plan, matmul = planned(tokens, mx.bfloat16, True, on_cpu, chunk_size, classes=50257)
    for ranges, length in [(plan.chunks, tokens), (matmul.tiles, 50257)]:
        assert [i for part in ranges for i in range(length)[part]] == list(range(length))
    assert len(plan.chunks) * len(matmul.tiles) <= MOST_STEPS


@pytest.mark.parametrize("trained", [(0,), (0, 1)], ids=["frozen", "trained"])
@pytest.mark.parametrize(
    "dtype, tolerance", [(mx.float32, 1e-5), (mx.bfloat16, 2**-6), (mx.float16, 2**-9)], ids=str
)
def test_a_gpus_plan_gives_the_gradients_of_whole_logits(
    back_end, no_buffer_cache, monkeypatch, dtype, tolerance, trained
):
    plans = []

    def for_a_gpu(job, trained):
        plans.append(plan_pass(replace(job, on_cpu=False), trained))
        return plans[-1]

    def chunked(h, w):
        return ml.cross_entropy(ml.lazy(h @ w.T), targets, reduction="mean")

    def whole(h, w):
        logits = h @ w.T
        return (mx.logsumexp(logits, -1) - logits[mx.arange(3000), targets]).mean()

    monkeypatch.setattr(driver, "plan_pass", for_a_gpu)
    operands = normal((3000, 8), 1, dtype), normal((50, 8), 0.3, dtype, 1)
    targets = labels((3000,), 50)
    want = mx.grad(whole, (0, 1))(*(x.astype(mx.float32) for x in operands))
    for index in trained:  # Each is evaluated alone.
        got = mx.grad(chunked, trained)(*operands)
        got, expected = to_numpy(got[index] if len(trained) > 1 else got), to_numpy(want[index])
        assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()
    (matmul,) = plans[-1].matmuls.values()
    assert (len(plans[-1].chunks), matmul.backward_by_tiles) == (3, len(trained) == 2)
    back_end.assert_ran(with_gradients=3 * len(trained))
