"""Heads with few classes, several codebooks, similarity matrices, and quantized hidden states."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_losses as ml

from support.arrays import labels, normal
from support.back_ends import on_the_cpu
from support.graphs import matmuls
from support.trees import assert_each_alone, assert_same_trees

pytestmark = pytest.mark.filterwarnings("error")

TOKENS, WIDTH, CLASSES, BOOKS = 12, 32, 40, 4
IDS = mx.array([5, 9, -1, 5])


def diagonal_set(x):
    x[mx.arange(TOKENS), mx.arange(TOKENS)] = -1e9
    return x


def quantized(h, w):
    return mx.quantized_matmul(h, *mx.quantize(mx.stop_gradient(w), 32), group_size=32)


# Each with the multiplications of its forward pass.
WHOLE, SQUARE = TOKENS * WIDTH * CLASSES, TOKENS * WIDTH * TOKENS
HEADS = {
    "a slice": (lambda h, w: (h @ w.T)[:, 3:7], WHOLE // 10),
    "a strided slice": (lambda h, w: (h @ w.T)[:, ::-10], WHOLE // 10),
    "a list": (lambda h, w: (h @ w.T)[:, IDS], WHOLE // 10),
    "a list, in a batch": (lambda h, w: (h.reshape(2, 6, -1) @ w.T)[..., IDS], WHOLE // 10),
    "take": (lambda h, w: mx.take(h @ w.T, IDS, -1), WHOLE // 10),
    "after a bias and a cap": (lambda h, w: mx.tanh((h @ w.T + w[:, 0]) / 3)[:, :4], WHOLE // 10),
    "quantized": (lambda h, w: quantized(h, w)[:, IDS] + w[0, 0], WHOLE // 10),
    "after a softmax": (lambda h, w: nn.log_softmax(h @ w.T)[:, IDS], WHOLE),
    "codebooks by reshape": (lambda h, w: (h @ w.T + w[:, 0]).reshape(TOKENS, BOOKS, -1), WHOLE),
    "the same, flat": (lambda h, w: 2 * (h @ w.T).reshape(TOKENS * BOOKS, -1), WHOLE),
    "one of them": (lambda h, w: (h @ w.T).reshape(TOKENS, BOOKS, -1)[:, 2], WHOLE // BOOKS),
    "by stack": (lambda h, w: mx.stack([h @ x.T for x in mx.split(w, BOOKS)], 1), WHOLE),
    "stacked first": (lambda h, w: mx.stack([h @ x.T for x in mx.split(w, BOOKS)]), WHOLE),
    "by a batch": (lambda h, w: h[None] @ w.reshape(BOOKS, -1, WIDTH).swapaxes(1, 2), WHOLE),
    "transposed": (lambda h, w: (w[0, 0] * (w @ h.T)).T, WHOLE),
    "without the diagonal": (lambda h, w: h @ (h * w[0]).T - 1e9 * mx.eye(TOKENS), SQUARE),
    "with it set": (lambda h, w: diagonal_set(h @ (h * w[0]).T).T, SQUARE),
    "with it masked": (lambda h, w: mx.where(mx.eye(TOKENS), -1e9, h @ (h * w[0]).T), SQUARE),
}


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("way", ["lazy", "chunked"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head(back_end, no_buffer_cache, name, way, wrap):
    head, forward = HEADS[name]
    arrays = normal((TOKENS, WIDTH), 0.4), normal((CLASSES, WIDTH), 0.4, seed=1)
    mx.eval(arrays)
    shape = head(*arrays).shape
    targets = (mx.arange(shape[-2]) + 1) % shape[-1] + mx.zeros(shape[:-1], mx.int32)

    def stock(h, w):
        return (nn.losses.cross_entropy(head(h, w), targets) * (targets + 1)).mean()

    def lazy(h, w):
        logits = ml.lazy(head(h, w), chunk_size=4)
        return (ml.cross_entropy(logits, targets) * (targets + 1)).mean()

    loss = lazy if way == "lazy" else ml.chunked(stock, chunk_size=4)
    counts = matmuls(loss(*arrays))
    assert sum(counts) == forward and max(counts) <= forward // 3
    assert not any(
        x.size >= TOKENS**2
        for x in ml._core.ops_under([loss(*arrays)])
        if ml._core.op_of(x).name == "Scatter"
    )
    step = wrap(mx.value_and_grad(loss, (0, 1)))
    assert_each_alone(lambda: step(*arrays), mx.value_and_grad(stock, (0, 1))(*arrays), 3e-5)


def test_ignored_codebooks(back_end, no_buffer_cache):
    arrays = normal((TOKENS, WIDTH), 0.4), normal((CLASSES, WIDTH), 0.4, seed=1)
    targets = mx.where(
        mx.arange(TOKENS)[:, None] < mx.arange(BOOKS) + 4, -1, labels((TOKENS, BOOKS), 10)
    )

    def step(through):
        def loss(h, w):
            logits = through(HEADS["codebooks by reshape"][0](h, w))
            return ml.cross_entropy(logits, targets, reduction="mean")

        return mx.value_and_grad(loss, (0, 1))(*arrays)

    assert sum(matmuls(step(ml.lazy))) == 3 * WHOLE * 8 // TOKENS
    assert_each_alone(lambda: step(ml.lazy), step(lambda x: x))


def test_both_directions_of_a_contrastive_loss(back_end, no_buffer_cache):
    def loss(images, texts):
        logits, targets = 2 * images @ texts.T, mx.arange(TOKENS)
        return sum(nn.losses.cross_entropy(x, targets).mean() for x in (logits, logits.T))

    arrays = normal((TOKENS, 4), 1), normal((TOKENS, 4), 1, seed=1)
    step = mx.value_and_grad(ml.chunked(loss, chunk_size=4), (0, 1))
    assert max(matmuls(step(*arrays))) <= 4 * 4 * TOKENS
    assert_each_alone(lambda: step(*arrays), mx.value_and_grad(loss, (0, 1))(*arrays))


@on_the_cpu
def test_a_head_that_quantizes_its_hidden_states(back_end, no_buffer_cache):
    head, hidden, targets = (
        nn.QQLinear(WIDTH, 64).eval(),
        normal((TOKENS, WIDTH)),
        labels((TOKENS,), 64),
    )
    logits = ml.lazy(head(hidden), chunk_size=1)  # Some releases of MLX take no more rows on a CPU.
    want = mx.concatenate([head(row[None]) for row in hidden])
    assert_same_trees(ml.cross_entropy(logits, targets), ml.cross_entropy(want, targets), 1e-5)


@on_the_cpu
def test_its_gradients_are_quantized_as_mlxs_are(back_end, no_buffer_cache, monkeypatch):
    """Only CUDA trains such a head, so `qqmm` is played by ordinary ops."""
    real = mx.qqmm

    def played(x, w, **options):
        x, w = (mx.dequantize(*mx.quantize(a, **options), **options, dtype=a.dtype) for a in (x, w))
        return x @ w.T

    hidden, weight, targets = normal((48, WIDTH), 1), normal((64, WIDTH), 0.2), labels((48,), 64)
    monkeypatch.setattr(mx, "qqmm", played)
    got = mx.grad(
        lambda h, w: ml.cross_entropy(ml.lazy(real(h, w), chunk_size=16), targets).sum(), (0, 1)
    )(hidden, weight)
    options = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    by_logits = mx.grad(lambda z: ml.cross_entropy(z, targets).sum())(
        played(hidden, weight, **options)
    )
    want = played(by_logits, weight.T, **options), played(by_logits.T, hidden.T, **options)
    assert_same_trees(got, want, 1e-4)
