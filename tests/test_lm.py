"""`lm.make_loss` gives what mlx-lm's `default_loss` gives, and leaves the model alone."""

import sys
import warnings
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from judge import labels, normal
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer
from tiny_models import VOCABULARY, add_adapters, build, quantized
from twins import assert_same_trees, log_softmax

import mlx_losses as ml
from mlx_losses import _core, lm

# A head that is not found gives a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BATCH = labels((3, 9), VOCABULARY)
LENGTHS = mx.array([[0, 9], [3, 6], [0, 2]])
STEPS = mx.arange(1, 9)
COUNTED = (LENGTHS[:, :1] <= STEPS) & (LENGTHS[:, 1:] >= STEPS)
CHUNKS = {"chunk_size": 8}


def step(model, loss, compiled=False):
    function = nn.value_and_grad(model, lambda *batch: loss(model, *batch))
    if compiled:
        function = mx.compile(function, inputs=model.state, outputs=model.state)
    result = function(BATCH, LENGTHS)
    mx.eval(result)
    return result


def assert_same_step(model, ours, stock=trainer.default_loss, kernels=3, compiled=False):
    want = step(model, stock)
    _core.take_kernel_counts()
    got = step(model, ours, compiled)
    assert _core.take_kernel_counts()[:2] == (0, kernels)
    assert_same_trees(got, want, 2e-5)


@pytest.mark.parametrize("how", ["eager", "compiled and checkpointed"])
@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_architectures(device, monkeypatch, name, how):
    model = build(name)
    loss = lm.make_loss(model, **CHUNKS)
    if how != "eager":
        layer = type(model.layers[0])
        monkeypatch.setattr(layer, "__call__", layer.__call__)  # To have it put back.
        trainer.grad_checkpoint(model.layers[0])
    assert_same_step(model, loss, compiled=how != "eager")


HEADS = {"llama": "model.embed_tokens", "qwen3": "lm_head"}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_quantized_heads(device, name, mode):
    model = add_adapters(quantized(build(name), mode), [])
    assert_same_step(model, lm.make_loss(model, **CHUNKS), compiled=True)


@pytest.mark.parametrize("made", ["before", "after"])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("name", HEADS)
def test_adapted_heads(device, name, dora, made):
    model = build(name)
    early = lm.make_loss(model, **CHUNKS)
    add_adapters(model, [HEADS[name]], dora)
    assert_same_step(model, early if made == "before" else lm.make_loss(model, **CHUNKS))


def test_bfloat16_model_is_split(device):
    model = build("gemma2")
    model.set_dtype(mx.bfloat16)
    got, want = (f(model, BATCH, LENGTHS) for f in (lm.make_loss(model), trainer.default_loss))
    assert got[0].item() == pytest.approx(want[0].item(), rel=2**-7)


class Odd(nn.Module):
    """Its logits are `finish(self, hidden)`."""

    def __init__(self, finish):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.offset, self.gain = mx.zeros(VOCABULARY), mx.array(1.0)
        self.finish = finish

    def __call__(self, tokens):
        return self.finish(self, self.embedding(tokens))


class Mixing(nn.Linear):
    def __call__(self, x):
        return super().__call__(mx.cumsum(x, -2))


def with_mixing_head():
    model = Odd(lambda m, h: m.head(h))
    model.head = Mixing(8, VOCABULARY)
    return model


ODD = {
    "no head module": (lambda m, h: h @ m.head.weight.T, "no module maps"),
    "a bias of zeros": (lambda m, h: m.head(h) + m.offset, "other parameters"),
    "a learned scale": (lambda m, h: m.head(h) * m.gain, "other parameters"),
    "a bypass": (lambda m, h: m.head(h) + 0 * h[..., :1], "other parameters or states"),
    "two uses": (lambda m, h: m.head(h) + m.head(-2 * h), "differ from the model's"),
    "a clip": (lambda m, h: mx.clip(m.head(h), -30, 30), "more than a positive scale"),
    "a negative scale": (lambda m, h: -m.head(h), "more than a positive scale"),
    "a banned token": (lambda m, h: m.head(h) - 9 * (mx.arange(VOCABULARY) == 50), "more than"),
    "only in training": (lambda m, h: m.head(h) * (1 + m.training), "more than"),
    "a stopped gradient": (lambda m, h: (z := m.head(h)) / 2 + mx.stop_gradient(z) / 2, "gradient"),
    "mixed tokens": (None, "differ from the model's"),
}


@pytest.mark.parametrize("name", ODD)
def test_a_model_that_cannot_be_split_warns_once_and_stays_right(device, name):
    finish, reason = ODD[name]
    model = Odd(finish) if finish else with_mixing_head()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_step(model, lm.make_loss(model, **CHUNKS), kernels=1)
    assert len(caught) == 1
    assert reason in str(caught[0].message)
    assert caught[0].filename == __file__


def snapshot(model):
    modules = [(path, type(m), m.training, list(m)) for path, m in model.named_modules()]
    arrays = [(path, id(array)) for path, array in tree_flatten(model.parameters())]
    return modules, arrays, np.array(mx.random.state[0]).tolist()


@pytest.mark.parametrize("failing_call", [None, 1, 2, 5, 8])
def test_the_model_is_left_as_it_was(failing_call):
    calls = []

    def finish(model, hidden):
        calls.append(mx.random.uniform())
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return model.head(hidden)

    model = Odd(finish)
    model.embedding.eval()
    before = snapshot(model)
    if failing_call:
        with pytest.raises(KeyboardInterrupt):
            lm.make_loss(model)
    else:
        lm.make_loss(model)
    assert snapshot(model) == before


def test_the_model_is_left_as_it_was_when_the_loss_fails():
    model = Odd(lambda m, h: m.head(h))
    loss, before = lm.make_loss(model), snapshot(model)
    model.finish = lambda m, h: 1 / 0
    with pytest.raises(ZeroDivisionError):
        loss(model, BATCH, LENGTHS)
    assert snapshot(model) == before


def test_the_first_padding_token(device, monkeypatch):
    model = build("llama")

    def count(**options):
        return lm.make_loss(model, **options)(model, BATCH, LENGTHS)[1].item()

    assert (count(), count(train_on_pad=True), count(train_on_pad=False)) == (14, 14, 12)
    stock = trainer.default_loss

    def mended(model, batch, lengths):
        return stock(model, batch, lengths - mx.array([0, 1]))

    monkeypatch.setattr(trainer, "default_loss", mended)
    assert_same_step(model, lm.make_loss(model, **CHUNKS), mended)


def test_no_counted_token_gives_zero(device):
    model = build("llama")
    loss = lm.make_loss(model, teacher=build("qwen3"))
    (value, count), grads = nn.value_and_grad(model, loss)(model, BATCH, mx.array([[20, 9]] * 3))
    assert (value.item(), count.item()) == (0, 0)
    assert not any(array.any() for _, array in tree_flatten(grads))


@pytest.mark.parametrize("teacher_splits", [True, False])
@pytest.mark.parametrize("weight, temperature", [(None, None), (0.8, 2), (1, 0.5)])
def test_distillation(device, weight, temperature, teacher_splits):
    model = build("cohere")
    teacher = build("gemma2", hidden_size=32) if teacher_splits else Odd(ODD["a clip"][0])
    shaping = {"label_smoothing": 0.1, "z_loss": 0.01}
    share, t = weight or 0.5, temperature or 1

    def stock(model, batch, _):
        logits, guide = model(batch[:, :-1]), teacher(batch[:, :-1])
        hard = nn.losses.cross_entropy(logits, batch[:, 1:], label_smoothing=0.1)
        hard += 0.01 * mx.logsumexp(logits, -1) ** 2
        soft = nn.losses.kl_div_loss(log_softmax(logits / t), log_softmax(guide / t))
        rows = (1 - share) * hard + share * t**2 * soft
        return (rows * COUNTED).sum() / COUNTED.sum(), COUNTED.sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = lm.make_loss(
            model,
            teacher=teacher,
            distill_weight=weight,
            temperature=temperature,
            **shaping,
            **CHUNKS,
        )
    assert len(caught) == (not teacher_splits)
    kernels = (3 if teacher_splits else 1) * (1 if weight == 1 else 2)
    assert_same_step(model, loss, stock, kernels, compiled=True)


@pytest.mark.parametrize("splits", [True, False])
def test_token_stats(device, splits):
    model = build("gemma2") if splits else Odd(ODD["a clip"][0])
    with nullcontext() if splits else pytest.warns(match="head was not found"):
        ours = lm.make_token_stats(model)

    def stock(model, tokens):
        return ml.token_stats(model(tokens[:, :-1]), tokens[:, 1:])

    def dpo(stats):
        return lambda m, batch, _: -nn.log_sigmoid(stats(m, batch).log_prob.sum(-1) / 50).mean()

    assert_same_trees(vars(ours(model, BATCH)), vars(stock(model, BATCH)), 1e-5)
    assert_same_trees(step(model, dpo(ours), compiled=True), step(model, dpo(stock)), 2e-5)


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"distill_weight": 0.5}, "distill_weight=0.5 needs a teacher"),
        ({"temperature": 1}, "temperature=1 needs a teacher"),
        ({"teacher": {}, "distill_weight": 2}, "distill_weight must be from 0 to 1"),
        ({"teacher": {}, "temperature": 0}, "temperature must be positive"),
        ({"teacher": {"vocab_size": 50}}, "96 classes and the teacher 50"),
        ({"label_smoothing": 1}, "label_smoothing"),
        ({"z_loss": -1}, "z_loss"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"train_on_pad": "no"}, "train_on_pad must be True, False or None"),
    ],
)
def test_bad_options(options, phrase):
    if "teacher" in options:
        options = {**options, "teacher": build("llama", **options["teacher"])}
    with pytest.raises(ValueError, match=rf"^\[make_loss\] .*{phrase}"):
        lm.make_loss(build("llama"), **options)


def test_bad_calls(monkeypatch):
    model = build("qwen3")
    loss = lm.make_loss(model)
    with pytest.raises(TypeError, match="teacher must be an MLX module, not str"):
        lm.make_loss(model, teacher="a path")
    for make in (lm.make_loss, lm.make_token_stats):
        with pytest.raises(TypeError, match=r"must return its logits as an mx\.array, not a tuple"):
            make(Odd(lambda m, h: (m.head(h), h)))
    with pytest.raises(ValueError, match=r"lengths must hold .* \(3, 2\), not \(3,\)"):
        loss(model, BATCH, LENGTHS[:, 1])
    with pytest.raises(ValueError, match=r"batch must be integers of shape \(rows, length\)"):
        loss(model, normal((3, 9)), LENGTHS)
    with pytest.raises(ValueError, match="does not use a head at 'lm_head'"):
        loss(build("llama"), BATCH, LENGTHS)
    with pytest.raises(ValueError, match=r"\[make_loss\] Call this outside mx.compile"):
        mx.compile(lambda: lm.make_loss(model)(model, BATCH, LENGTHS), inputs=model.state)()
    monkeypatch.setitem(sys.modules, "mlx_lm.tuner.trainer", None)
    with pytest.raises(ImportError, match="pip install mlx-lm"):
        lm.make_loss(model)
