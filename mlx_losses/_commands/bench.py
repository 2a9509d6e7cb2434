"""`bench`: loss and gradient beside stock MLX and a copy of the logits, on the default device."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.nn import losses

from .. import _accuracy, cross_entropy, kl_div
from .._arguments import type_name
from . import machine, measure

Loss = Callable[[mx.array, mx.array], mx.array]


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, int]
    dtype: mx.Dtype
    ours: Loss
    stock: Loss
    has_labels: bool


def _cross_entropy(
    name: str, shape: tuple[int, int], dtype: mx.Dtype, smoothing: float = 0
) -> Case:
    ours = partial(cross_entropy, label_smoothing=smoothing, reduction="mean")
    stock = partial(losses.cross_entropy, label_smoothing=smoothing, reduction="mean")
    return Case(name, shape, dtype, ours, stock, has_labels=True)


def _kl_from_logits(name: str, shape: tuple[int, int], dtype: mx.Dtype) -> Case:
    def stock(inputs: mx.array, targets: mx.array) -> mx.array:
        log_q, log_p = (x - mx.logsumexp(x, -1, keepdims=True) for x in (inputs, targets))
        return losses.kl_div_loss(log_q, log_p, reduction="mean")

    ours = partial(kl_div, reduction="mean", space="logits")
    return Case(name, shape, dtype, ours, stock, has_labels=False)


CASES = [
    _cross_entropy("cross_entropy", (1024, 32000), mx.float32),
    _cross_entropy("cross_entropy", (512, 128256), mx.bfloat16),
    _cross_entropy("cross_entropy, smoothed", (1024, 32000), mx.float32, smoothing=0.1),
    _kl_from_logits("kl_div from logits", (512, 32000), mx.float32),
]


@dataclass(frozen=True)
class Figures:
    loss: str
    shape: tuple[int, int]
    dtype: str
    ms: float
    copy_ms: float
    stock_ms: float
    # Peak memory, as fractions of the logits.
    beyond_gradient: float
    stock_beyond_gradient: float
    in_all_when_donated: float


def _scores(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    random = np.random.default_rng(int(mx.random.randint(0, 2**30)))
    return mx.array(3 * random.standard_normal(shape, np.float32)).astype(dtype)


def _copy_of(logits: mx.array) -> measure.Work:
    """One read and one write, the least that a gradient can cost."""
    if mx.default_device() == mx.gpu:
        return lambda: -logits
    source = np.array(logits.view(mx.uint8))
    return partial(np.copyto, source.copy(), source)


def _check(case: Case, logits: mx.array, targets: mx.array) -> None:
    """Of the first and last rows, against the plain formula in float64."""
    ends = mx.array([0, case.shape[0] - 1])
    step = mx.value_and_grad(case.ours)
    grad = step(logits, targets)[1][ends] * (case.shape[0] / 2)
    operands = logits[ends], targets[ends]
    loss = case.ours(*operands)
    with mx.stream(mx.Device(mx.cpu)):
        want = [_accuracy.to_numpy(x) for x in step(operands[0].astype(mx.float64), operands[1])]
    if max(_accuracy.loss_error(loss, want[0]), _accuracy.field_error(grad, want[1])) > 1:
        raise SystemExit(f"[bench] {case.name} disagrees with float64, so it was not timed.")


def run(case: Case) -> Figures:
    rows, classes = case.shape
    logits = _scores(case.shape, case.dtype)
    targets = (
        mx.random.randint(0, classes, (rows,))
        if case.has_labels
        else _scores(case.shape, case.dtype)
    )
    mx.eval(logits, targets)
    _check(case, logits, targets)
    ours, stock = mx.value_and_grad(case.ours), mx.value_and_grad(case.stock)

    time, copy = measure.median_seconds([partial(ours, logits, targets), _copy_of(logits)], 31)
    # Stock MLX counts at its better, eager or compiled.
    stocks: list[measure.Work] = [partial(f, logits, targets) for f in (stock, mx.compile(stock))]
    stock_time = min(measure.median_seconds(stocks, 3))
    stock_peak = min(measure.peak_bytes(work()) for work in stocks)
    peak = measure.peak_bytes(ours(logits, targets))
    donated_peak = measure.peak_bytes(ours(measure.unshared_copy(logits), targets))
    return Figures(
        case.name,
        case.shape,
        type_name(logits),
        time * 1e3,
        copy * 1e3,
        stock_time * 1e3,
        peak / logits.nbytes - 1,
        stock_peak / logits.nbytes - 1,
        donated_peak / logits.nbytes,
    )


def _line(loss: str, *cells: str) -> None:
    widths = (24, 8, 8, 10, 9, 10, 10)
    print(f"{loss:<24}" + "".join(map(str.rjust, cells, widths)), flush=True)


def main(json_path: Path | None) -> int:
    mx.random.seed(0)
    # With MLX's small default cache on the CPU, we would be timing page faults.
    mx.set_cache_limit(2 << 30)
    facts = machine.describe()
    machine.show(facts)
    _line("loss and gradient", "logits", "ms", "x copy", "speed-up", "extra", "stock's", "donated")
    results = []
    for case in CASES:
        results.append(f := run(case))
        _line(
            f.loss,
            f"{f.shape[0]} x {f.shape[1]} {f.dtype}",
            f"{f.ms:.2f}",
            f"{f.ms / f.copy_ms:.2f}",
            f"{f.stock_ms / f.ms:.1f}",
            f"{f.beyond_gradient:.2%}",
            f"{f.stock_beyond_gradient:.0%}",
            f"{f.in_all_when_donated:.2%}",
        )
        mx.clear_cache()
    print(
        "\nx copy: our time over that of one copy of the logits (NumPy on one thread, or the GPU)."
        "\nspeed-up: the time of mlx.nn.losses, eager or compiled, over ours."
        "\nextra, stock's: peak memory beyond the gradient, as a share of the logits."
        "\ndonated: peak memory in all, when nothing else holds the logits."
    )
    if json_path:
        report = {"machine": facts, "results": [asdict(figures) for figures in results]}
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    return 0
