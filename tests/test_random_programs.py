"""Seeded programs that nest losses, gradients, checkpoints and compile, against ordinary ops."""

import random

import mlx.core as mx
import pytest
from twins import LINEAR_TWINS, TWINS, assert_same_trees, model

from mlx_losses import _core

OURS, STOCK = 0, 1


def program(side, seed, depth):
    """A function of (hidden, head) that returns a scalar, and one value per row beside it.

    With a negative depth it takes no gradient inside.
    """

    def run(hidden, head):
        draw = random.Random(seed)
        states, rows = [hidden], [mx.cos(hidden[:, 0])]
        for number in range(draw.randint(2, 7)):
            loss = draw.choice([*TWINS.values(), *LINEAR_TWINS.values()])[side]
            h, a, b = draw.choice(states), draw.choice(rows), draw.choice(rows)
            match draw.randrange(9 if depth >= 0 else 7) if number else 0:
                case 0 | 1:
                    rows.append(loss(h, head))
                case 2:
                    rows.append(mx.tanh(a) * mx.stop_gradient(b))
                case 3:
                    rows.append(mx.tanh(a * b))
                case 4:
                    states.append(h * mx.tanh(a)[:, None])
                case 5:
                    rows.append(mx.checkpoint(loss)(h, head))
                case 6:
                    rows.append(mx.compile(loss)(h, head))
                case 7:
                    (value,), grads = mx.vjp(loss, [h, head], [mx.tanh(a)])
                    rows.append(value)
                    states.append(mx.tanh(grads[0] / 4))
                case 8 if depth:
                    inner = program(side, draw.random(), depth - 1)
                    (value, beside), grad = mx.value_and_grad(inner)(h, head)
                    rows.append(mx.tanh(beside + value / 20))
                    states.append(mx.tanh(grad / 4))
        terms = [*draw.sample(rows, 2), rows[1], rows[-1], states[-1]]
        return sum(term.sum() for term in terms), draw.choice(rows)

    return run


def step(side, seed, depth=1):
    return mx.value_and_grad(program(side, seed, depth), (0, 1))


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_eager(device, first_seed):
    hidden, head, _ = model()
    for seed in range(first_seed, first_seed + 100):
        assert_same_trees(step(OURS, seed)(hidden, head), step(STOCK, seed)(hidden, head), 1e-3)
        assert _core.take_kernel_counts()[1] > 0, seed


def survives_fusion(function):
    """Runs compile's passes, but not its slow code generation."""
    try:
        mx.compile(function)(*model()[:2])
    except IndexError:
        return False
    return True


def test_first_derivatives_survive_fusion(device, fusion):
    assert [seed for seed in range(600) if not survives_fusion(step(OURS, seed, depth=-1))] == []


def test_higher_derivatives_survive_fusion_wherever_ordinary_ops_do(device, fusion):
    lost = [seed for seed in range(600) if not survives_fusion(step(OURS, seed))]
    assert [seed for seed in lost if survives_fusion(step(STOCK, seed))] == []


@pytest.mark.parametrize("name", TWINS)
def test_plain_formulas_survive_fusion(device, fusion, monkeypatch, name):
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    (hidden, head, _), loss = model(), TWINS[name][OURS]
    compiled = mx.compile(mx.value_and_grad(lambda h, w: loss(h, w).mean(), (0, 1)))
    assert compiled(hidden, head)[1][0].shape == hidden.shape


def assert_compiles_right(seed):
    hidden, head, _ = model()
    got = mx.compile(step(OURS, seed))(hidden, head)
    assert_same_trees(got, step(STOCK, seed)(hidden, head), 1e-3)
    assert _core.take_kernel_counts()[1] > 0


def test_compiled(device):
    for seed in range(40):
        assert_compiles_right(seed)


def test_compiled_with_fusion(device, fusion):
    assert_compiles_right(1)
