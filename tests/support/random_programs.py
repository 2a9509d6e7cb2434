"""Seeded programs that nest losses, gradients, checkpoints and compile."""

import random

import mlx.core as mx

from support.stock_pairs import CHUNKED_PAIRS, PAIRS

OURS, STOCK = 0, 1


def program(side, seed, depth):
    """Makes a function from (hidden, head) to a scalar, and one value per row beside it.

    With a negative depth it takes no gradient inside.
    """

    def run(hidden, head):
        draw = random.Random(seed)
        states, rows = [hidden], [mx.cos(hidden[:, 0])]
        for number in range(draw.randint(2, 7)):
            loss = draw.choice([*PAIRS.values(), *CHUNKED_PAIRS.values()])[side]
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
