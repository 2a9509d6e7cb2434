"""Each transform gives what it gives on ordinary ops, from the number of kernels we promise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from judge import SPACES, in_space, labels, normal
from twins import LINEAR_TWINS, ROWS, TWINS, assert_same_trees, model

import mlx_losses as ml
from mlx_losses import _core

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


@pytest.mark.parametrize("loss", TWINS)
@pytest.mark.parametrize("name", CASES)
def test_transform(device, name, loss):
    (function, counts), (ours, stock), (h, w, m) = CASES[name], TWINS[loss], model()
    got = function(lambda h: ours(h, w), h, m)
    mx.eval(got)
    ran = _core.take_kernel_counts()[:2]
    assert_same_trees(got, function(lambda h: stock(h, w), h, m))
    assert sum(ran) > 0 if None in counts else ran == counts


@pytest.mark.parametrize("loss", LINEAR_TWINS)
@pytest.mark.parametrize("name", CASES)
def test_transform_of_a_linear_loss(device, name, loss):
    function, (h, w, m) = CASES[name][0], model()

    def results(twin):  # The head depends on the hidden states, so that it is trained too.
        return function(lambda h: twin(h, w + h[:1] / 4), h, m)

    got = results(LINEAR_TWINS[loss][0])
    mx.eval(got)
    assert sum(_core.take_kernel_counts()) > 0
    assert_same_trees(got, results(LINEAR_TWINS[loss][1]))


@pytest.mark.parametrize("loss", ["three chunks", "lazy on both sides"])
@pytest.mark.parametrize("name", CASES)
def test_transform_with_a_frozen_head(device, name, loss):
    function, (ours, stock), (h, w, m) = CASES[name][0], LINEAR_TWINS[loss], model()
    assert_same_trees(function(lambda h: ours(h, w), h, m), function(lambda h: stock(h, w), h, m))
    assert sum(_core.take_kernel_counts()) > 0


@pytest.mark.parametrize("loss", TWINS)
@pytest.mark.parametrize("name", ["checkpoint", "vmap_of_grad", "jvp_of_grad", "hessian"])
def test_transform_on_the_reference(device, monkeypatch, name, loss):
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    function, (ours, stock), (h, w, m) = CASES[name][0], TWINS[loss], model()
    assert_same_trees(function(lambda h: ours(h, w), h, m), function(lambda h: stock(h, w), h, m))
    device.assert_ran()


def whole_losses(reduction):
    """Functions of two arrays of scores."""

    def divergence(space):
        squash = mx.sigmoid if space == "probs" else mx.tanh
        return lambda x, y: ml.kl_div(squash(x), squash(y), reduction=reduction, space=space).sum()

    def cross_entropy(x, y):
        return ml.cross_entropy(x, y.argmax(-1), label_smoothing=0.1, reduction=reduction).sum()

    def soft(x, y):
        return ml.cross_entropy(x, mx.abs(y), reduction=reduction, z_loss=0.1, softcap=4).sum()

    def stats(x, y):
        found = ml.token_stats(x, y.argmax(-1), logit_scale=0.5)
        return (found.log_prob + found.entropy).sum()

    def mixed(x, y):
        return ml.kl_div(
            x, -mx.abs(y), -1, reduction, space="logits", target_space="log_probs"
        ).sum()

    def js_div(x, y):
        return ml.js_div(x, y, reduction=reduction, space="logits", temperature=2).sum()

    return [cross_entropy, soft, stats, mixed, js_div, *map(divergence, SPACES)]


@pytest.mark.parametrize("number", range(8))
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_built_in_reductions_take_one_kernel(device, reduction, number):
    mx.eval(
        mx.value_and_grad(whole_losses(reduction)[number])(normal((5, 9)), normal((5, 9), seed=1))
    )
    device.assert_ran(with_gradients=1)


@pytest.mark.parametrize(
    "name", ["jvp", "jvp_of_grad", "hessian", "grad_of_vmap", "compile_of_grad"]
)
def test_built_in_mean_under_transforms(device, name):
    (h, w, m), function, targets = model(), CASES[name][0], labels((ROWS,), 8)

    def results(loss):
        return function(lambda h: m * loss(h @ w.T, targets, m, reduction="mean"), h, m)

    assert_same_trees(results(ml.cross_entropy), results(nn.losses.cross_entropy))


@pytest.mark.parametrize("number", range(8))
def test_shapeless_compile_follows_rows_and_classes(device_or_reference, number):
    traces, step = [], mx.value_and_grad(whole_losses("mean")[number])
    compiled = mx.compile(lambda x, y: traces.append(1) or step(x, y), shapeless=True)
    for shape in [(2, 4, 9), (3, 7, 9), (1, 5, 40)]:
        x, y = normal(shape), normal(shape, seed=1)
        assert_same_trees(compiled(x, y), step(x, y), 1e-5)
    assert len(traces) == 1
    device_or_reference.assert_ran(loss_only=3, with_gradients=6)


def test_shapeless_compile_checks_the_shapes_it_is_given(device):
    compiled = mx.compile(ml.cross_entropy, shapeless=True)
    for rows, classes in [(4, 9), (6, 40)]:
        arguments = normal((rows, classes)), labels((rows,), classes)
        assert mx.array_equal(compiled(*arguments), ml.cross_entropy(*arguments))
    with pytest.raises(ValueError, match=r"\[cross_entropy\].*\(8,9\).*\(8\).*\(4\)"):
        compiled(normal((8, 9)), labels((4,), 9))


def weighted_step(logits, targets, class_weights):
    return mx.value_and_grad(
        lambda x: ml.cross_entropy(x, targets, None, -1, 0.1, "mean", class_weights=class_weights)
    )(logits)


def test_shapeless_compile_follows_the_class_weights(device, fusion):
    compiled = mx.compile(weighted_step, shapeless=True)
    for rows, classes in [(4, 9), (6, 40)]:
        arguments = normal((rows, classes)), labels((rows,), classes), abs(normal((classes,)))
        assert_same_trees(compiled(*arguments), weighted_step(*arguments), 1e-5)
    with pytest.raises(ValueError, match=r"class_weights of shape \(40\), not \(9\)"):
        compiled(*arguments[:2], mx.ones(9))


@pytest.mark.parametrize("logits_axis", [0, None])
def test_vmap_over_class_weights(device, logits_axis):
    logits, targets, weights = normal((3, 4, 9)), labels((4,), 9), abs(normal((9, 3), seed=1))
    each = [weighted_step(logits[i * (logits_axis == 0)], targets, weights[:, i]) for i in range(3)]
    got = mx.vmap(weighted_step, (logits_axis, None, 1))(
        logits if logits_axis == 0 else logits[0], targets, weights
    )
    assert_same_trees(got, [mx.stack(results) for results in zip(*each, strict=True)], 1e-5)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (2, 1)], ids=str)
def test_vmap_over_either_argument(device, in_axes):
    def stacked(arrays, axis):
        return arrays[0] if axis is None else mx.stack(arrays, axis)

    logits = [normal((4, 9), seed=0 if in_axes[0] is None else i) for i in range(3)]
    targets = [labels((4,), 9, 0 if in_axes[1] is None else i) for i in range(3)]
    step = mx.value_and_grad(lambda x, t: ml.cross_entropy(x, t, reduction="mean"))
    got = mx.vmap(step, in_axes)(stacked(logits, in_axes[0]), stacked(targets, in_axes[1]))
    assert_same_trees(
        got, [mx.stack(each) for each in zip(*map(step, logits, targets), strict=True)], 1e-6
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "kl_div"])
def test_second_derivative_with_a_masked_class(device, loss):
    def curvature(x):
        teacher = mx.where(mx.isinf(x), x, 0)
        f = {
            "cross_entropy": lambda x: ml.cross_entropy(x, 0),
            "kl_div": lambda x: ml.kl_div(x, teacher, space="logits"),
        }[loss]
        return mx.grad(lambda x: mx.grad(f)(x)[:3].square().sum())(x)

    x = normal((3,), 1)
    masked = curvature(mx.concatenate([x, mx.array([-mx.inf])]))
    assert_same_trees(masked, mx.pad(curvature(x), (0, 1)), 1e-5)


def test_stream_argument_holds_for_every_op(device_or_reference):
    stream, x = mx.new_stream(mx.default_device()), normal((3, 4, 5))
    targets, weights, probs = (
        labels((3, 5), 4).astype(mx.uint64),
        normal((3, 5)),
        in_space(x, "probs"),
    )
    by_class, by_row = mx.ones(4, mx.float16), labels((3, 4), 5)
    options = {"class_weights": by_class, "z_loss": 1, "softcap": 2, "stream": stream}
    mx.eval(x, targets, weights, probs, by_class, by_row)

    # A stream belongs to the thread that made it, so an op on the default stream of a thread
    # that has ended cannot be evaluated.
    def build():
        return [
            ml.cross_entropy(x, targets, weights, 1, 0.1, "mean", ignore_index=1, stream=stream),
            ml.cross_entropy(x, probs, None, 1, 0.1, "mean", stream=stream),
            ml.kl_div(x, weights[0, 0].item(), (0, 2), "mean", space="logits", stream=stream),
            ml.cross_entropy(x, targets, None, 1, 0.1, "mean", **options),
            vars(ml.token_stats(x, by_row, ignore_index=1, stream=stream)),
            ml.js_div(x, probs, 1, "mean", space="logits", weights=weights, stream=stream),
            ml.js_div(probs, probs, space="probs", stream=stream),
            ml.kl_div(probs, probs, 0, "elementwise", space="probs", stream=stream),
        ]

    with ThreadPoolExecutor(1) as pool:
        got, stray = pool.submit(lambda: (build(), -x)).result()
    assert_same_trees(got, build(), 0)
    with pytest.raises(RuntimeError):
        mx.eval(stray)


def test_stream_may_be_a_device():
    x = normal((3, 5))
    for stream in (mx.cpu, mx.Device(mx.cpu), mx.new_thread_local_stream(mx.cpu)):
        assert mx.allclose(
            ml.cross_entropy(x, [0, 1, 2], stream=stream), ml.cross_entropy(x, [0, 1, 2])
        )


def test_compiled_training_step_with_state(device, fusion):
    def train(loss):
        mx.random.seed(0)
        head, optimizer = nn.Linear(4, 8), optim.SGD(0.1, momentum=0.5)
        state = [head.state, optimizer.state]

        def step(h, t):
            value, grads = nn.value_and_grad(head, lambda: loss(head(h), t, reduction="mean"))()
            optimizer.update(head, grads)
            return value

        step = mx.compile(step, inputs=state, outputs=state)
        return [step(normal((n, 4)), labels((n,), 8)) for n in (6, 6, 4, 6)], head.parameters()

    assert_same_trees(train(ml.cross_entropy), train(nn.losses.cross_entropy))
    device.assert_ran(with_gradients=4)


def test_float64_exports_as_it_is(cpu, tmp_path):
    path, logits = str(tmp_path / "loss.mlxfn"), normal((3, 5)).astype(mx.float64)

    def loss(x):
        return ml.cross_entropy(x, [0, -1, 4], reduction="mean")

    mx.export_function(path, loss, logits)
    assert mx.import_function(path)(logits)[0] == loss(logits)


def test_export_needs_the_reference(device, monkeypatch, tmp_path):
    path, arguments = str(tmp_path / "step.mlxfn"), (normal((3, 5)), labels((3,), 5))
    step = mx.value_and_grad(lambda x, t: ml.cross_entropy(x, t, reduction="mean"))
    want = step(*arguments)
    with pytest.raises(ValueError, match="Unable to serialize primitive"):
        mx.export_function(path, step, *arguments)
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    mx.export_function(path, step, *arguments)
    assert_same_trees(mx.import_function(path)(*arguments), want, 1e-5)
