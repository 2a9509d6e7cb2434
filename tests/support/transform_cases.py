"""Uses of a loss under MLX's transforms, each with the number of kernels that it may take."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from support.stock_pairs import ROWS

stop = mx.stop_gradient
CASES = {}


def case(loss_only=None, with_gradients=None):
    """Registers `function(L, h, m)`, where `L(h)` is a loss per row, with its kernel counts."""

    def register(function):
        CASES[function.__name__] = function, (loss_only, with_gradients)
        return function

    return register


def vg(function, x):
    return mx.value_and_grad(function)(x)


def pullback(function, x, cotangent):
    (value,), (grad,) = mx.vjp(function, [x], [cotangent])
    return value, grad


@case(1, 0)
def no_gradient(L, h, m):
    return L(h).mean()


@case(0, 1)
def mean(L, h, m):
    return vg(lambda h: L(h).mean(), h)


@case(0, 1)
def masked_by_the_caller(L, h, m):
    return vg(lambda h: (L(h) * (m > 0.7)).astype(mx.float32).sum() / (m > 0.7).sum(), h)


@case(0, 1)
def rows_returned_too(L, h, m):
    def f(h):
        rows = L(h)
        return rows.sum() * 1024, rows

    return vg(f, h)


@case(1, 0)
def rows_returned_but_not_differentiated(L, h, m):
    return vg(lambda h: (h.square().sum(), L(h)), h)


@case(0, 1)
def loss_evaluated_before_its_gradient(L, h, m):
    loss, grad = vg(lambda h: L(h).sum(), h)
    mx.eval(loss)
    return loss, grad


@case(0, 2)
def compile_of_grad(L, h, m):
    step = mx.compile(lambda h: vg(lambda h: L(h).mean(), h))
    return step(h + 1), step(h)


@case(0, 1)
def grad_of_compile(L, h, m):
    return vg(mx.compile(lambda h: L(h).mean()), h)


@case(2, 1)
def compiled_loss_reused_around_grad(L, h, m):
    f = mx.compile(L)
    return f(h), vg(lambda h: f(h).sum(), h), f(2 * h)


@case(0, 2)
def compiled_twins_as_outputs(L, h, m):
    def f(h):
        (a, grad_a), (b, grad_b) = pullback(L, h, m), pullback(L, h, m)
        return grad_a, grad_b, b, a + 1

    return mx.compile(f)(h)


@case(1, 1)
def checkpoint(L, h, m):
    return vg(mx.checkpoint(lambda h: L(h).mean()), h)


@case(1, 1)
def compiled_checkpoint(L, h, m):
    return mx.compile(lambda h: vg(mx.checkpoint(lambda h: L(h).mean()), h))(h)


@case(1, 1)
def cotangent_needs_the_loss(L, h, m):
    return vg(lambda h: L(h).square().sum(), h)


@case(1, 2)
def two_losses_weight_each_other(L, h, m):
    return vg(lambda h: (L(h) * L(2 * h)).sum(), h)


@case(1, 3)
def three_losses_in_a_ring(L, h, m):
    def f(h):
        a, b, c = L(h), L(2 * h), L(-h)
        return (a * stop(b) + b * stop(c) + c * stop(a)).sum()

    return vg(f, h)


@case(1, 2)
def loss_feeds_a_loss(L, h, m):
    return vg(lambda h: L(h * mx.tanh(L(h))[:, None]).sum(), h)


@case(1, 1)
def cotangent_too_deep_to_search(L, h, m):
    for _ in range(300):
        m = mx.cos(m)
    return vg(lambda h: (L(h) * m).sum(), h)


@case(1, 1)
def evaluated_inside(L, h, m):
    def f(h):
        rows = L(h)
        mx.eval(rows)
        return rows.mean()

    return vg(f, h)


@case(1, 0)
def vmap_alone(L, h, m):
    return mx.vmap(L, in_axes=1)(mx.stack([h, -h], 1))


@case(0, 1)
def vmap_of_grad(L, h, m):
    return mx.vmap(lambda h: vg(lambda h: L(h).sum(), h))(mx.stack([h, -h]))


@case(0, 1)
def grad_of_vmap(L, h, m):
    return vg(lambda h: mx.vmap(L)(h).sum(), mx.stack([h, -h]))


@case(0, 1)
def jacobian(L, h, m):
    return mx.vmap(lambda cotangent: pullback(L, h, cotangent))(mx.eye(ROWS))


@case(1, 0)
def jvp(L, h, m):
    return mx.jvp(L, [h], [mx.cos(h)])


@case(0, 1)
def jvp_of_grad(L, h, m):
    return mx.jvp(lambda h: vg(lambda h: (L(h) * h[:, 0]).sum(), h), [h], [mx.cos(h)])


@case(0, 1)
def second_derivative(L, h, m):
    def f(h):
        loss, grad = vg(lambda h: L(h).sum(), h)
        return loss + grad.square().sum()

    return vg(f, h)


@case()
def third_derivative(L, h, m):
    def penalty(f):
        return lambda h: mx.sin(mx.grad(f)(h)).sum()

    return vg(penalty(penalty(lambda h: L(h).sum())), h)


@case(0, 1)
def hessian(L, h, m):
    basis = mx.eye(h.size).reshape(-1, *h.shape)
    return mx.vmap(lambda v: pullback(mx.grad(lambda h: L(mx.sin(h)).sum()), h, v)[1])(basis)


@case(0, 2)
def outer_grad_of_the_inner_value(L, h, m):
    return vg(lambda h: vg(lambda h: (L(h) * m).sum(), h)[0], h)


@case()
def outer_grad_by_the_cotangent(L, h, m):
    return vg(lambda m: pullback(L, h, m)[1].square().sum(), m)


@case()
def outer_grad_after_logging_the_inner_loss(L, h, m):
    def f(m):
        loss, grad = pullback(L, h, 2 * m)
        mx.eval(loss)
        return grad.square().sum()

    return vg(f, m)


@case()
def inner_cotangent_with_an_infinite_slope(L, h, m):
    return vg(lambda p: pullback(L, h * (1 + p[:, None]), mx.sqrt(p))[0].sum(), m * mx.arange(ROWS))


@case()
def logged_inner_loss_with_an_infinite_slope(L, h, m):
    def f(p):
        loss, _ = pullback(L, h, mx.sqrt(p))
        mx.eval(loss)
        return (loss * p).sum()

    return vg(f, m * mx.arange(ROWS))


@case()
def inner_cotangent_without_a_vjp(L, h, m):
    def cotangent(h):
        return mx.linalg.inv(h @ h.T + mx.eye(ROWS), stream=mx.cpu)[0]

    return vg(lambda h: pullback(L, h, cotangent(h))[0].sum(), h)


@case()
def middle_pass_uses_the_loss_and_outer_the_gradient(L, h, m):
    def outer(m):
        kept = []

        def middle(m):
            loss, grad = pullback(L, h * m[:, None], m * m)
            kept.append(grad)
            return loss.sum()

        return mx.grad(middle)(m).sum() + kept[0].square().sum()

    return vg(outer, m)


@case()
def hooks_that_evaluate_during_the_backward_pass(L, h, m):
    hook = mx.custom_function(lambda x: x)

    @hook.vjp
    def _(primal, cotangent, output):
        mx.eval(cotangent, output)
        return cotangent

    return vg(lambda h: hook(L(h)).sum(), h), vg(lambda h: L(hook(h)).sum(), h)


@case()
def loss_survives_a_failed_backward_pass(L, h, m):
    broken, kept = mx.custom_function(lambda x: x), []
    broken.vjp(lambda *_: 1 / 0)

    def f(h):
        kept.append(L(broken(h)))
        return kept[0].sum()

    with pytest.raises(ZeroDivisionError):
        vg(f, h)
    return kept


@case(0, 50)
def cotangent_from_another_stream(L, h, m):
    first, second = (mx.new_stream(mx.default_device()) for _ in range(2))

    def f(h):
        with mx.stream(first):
            rows = L(h)
        with mx.stream(second):
            return (rows * mx.exp(h[:, 0])).sum()

    results = [vg(f, h + i / 50) for i in range(50)]
    for i, result in enumerate(results):
        mx.async_eval(result[i % 2])
    return results


@case(0, 200)
def python_threads(L, h, m):
    start = threading.Barrier(4)

    def work(number):
        step = mx.value_and_grad(lambda h: (L(h) * m).sum())
        step = mx.compile(step) if number % 2 else step
        start.wait()
        results = []
        for i in range(50):
            results.append(step(h + i / 50))
            mx.eval(results[-1])
        return results

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))
