"""The manual's code does what it says."""

import re

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.tuner.losses
import pytest
import torch
from judge import labels, normal
from toolchain import ROOT
from twins import assert_same_trees, log_softmax

import mlx_losses as ml

VOCABULARY = 11


def run_code(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, names)
    return names


def test_readme():
    names = run_code("README.md")
    assert names["loss"] > 0
    assert names["distance"] > 0
    assert not names["grad"][6:].any()


def test_linear_losses_page():
    names = run_code("docs/linear.md")
    assert 10 < names["loss"] < 11
    assert names["grads"]["weight"].any()


@pytest.fixture(scope="module")
def recipes():
    return run_code("docs/recipes.md")


def language_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY))


def batch(seed, counted=0.0):
    return labels((2, 9), VOCABULARY, seed).astype(mx.uint32), normal((2, 9), seed=seed) > counted


def log_probs(model, tokens, mask):
    all_of_them = log_softmax(model(tokens[:, :-1]))
    return mx.take_along_axis(all_of_them, tokens[:, 1:, None], -1)[..., 0] * mask[:, 1:]


def stock_lm_loss(model, tokens, mask):
    return -log_probs(model, tokens, mask).sum() / mask[:, 1:].sum()


def assert_same_step(ours, stock, *arguments):
    model = language_model()
    assert_same_trees(
        *(nn.value_and_grad(model, f)(model, *arguments) for f in (ours, stock)), 1e-5
    )


def test_masked_loss(device, recipes):
    assert_same_step(recipes["lm_loss"], stock_lm_loss, *batch(0))
    device.assert_ran(with_gradients=1)


def test_accumulation_equals_one_large_batch(device, recipes):
    model, batches = language_model(), [batch(0, -9), batch(1, 2), batch(2)]
    whole = [mx.concatenate(arrays) for arrays in zip(*batches, strict=True)]
    want = nn.value_and_grad(model, stock_lm_loss)(model, *whole)
    assert_same_trees(recipes["accumulate"](model, batches), want, 1e-5)
    device.assert_ran(with_gradients=3)


def test_distillation(device, recipes):
    def stock(model, teacher, tokens, mask):
        soft = nn.losses.kl_div_loss(
            *(log_softmax(m(tokens[:, :-1]) / 2) for m in (model, teacher))
        )
        mean = (soft * mask[:, 1:]).sum() / mask[:, 1:].sum()
        return stock_lm_loss(model, tokens, mask) / 2 + 2 * mean

    assert_same_step(recipes["distillation_loss"], stock, language_model(), *batch(0))
    device.assert_ran(with_gradients=2)


def test_dpo(device, recipes):
    def stock(model, reference, *answers):
        a, b = ((log_probs(model, *x) - log_probs(reference, *x)).sum(-1) for x in answers)
        return mx.log1p(mx.exp(0.1 * (b - a))).mean()

    assert_same_step(recipes["dpo_loss"], stock, language_model(), batch(0), batch(1))
    device.assert_ran(loss_only=4, with_gradients=2)


@pytest.mark.parametrize(
    "section, library",
    [
        ("mlx.nn.losses", nn.losses),
        ("mlx-lm", mlx_lm.tuner.losses),
        ("PyTorch", torch.nn.functional),
    ],
)
def test_migration_table(section, library):
    text = (ROOT / "docs/migrating.md").read_text().split(f"## {section}\n")[1].split("## ")[0]
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", text.replace(", ...", ""), re.MULTILINE)
    assert len(rows) >= 2
    x, y = normal((6, 5), 1), normal((6, 5), 1, seed=1)
    arrays = {"x": x, "y": y, "t": mx.array([0, 1, 2, 3, 4, 2], mx.int64), "w": abs(y[0])}
    arrays |= {"log_q": log_softmax(x), "log_p": log_softmax(y), "p": mx.softmax(y, -1)}
    tensors = {name: torch.tensor(array.tolist()) for name, array in arrays.items()}
    for there, here in rows:
        want = eval(there, {**vars(library), "nn": nn}, tensors if section == "PyTorch" else arrays)
        assert_same_trees(eval(here, {"ml": ml}, arrays), mx.array(want.tolist()), 1e-5)
