"""`bench`: loss and gradient beside stock MLX and a copy of the logits, on the default device."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .. import _float64, cross_entropy, kl_div
from . import machine, measure


@dataclass(frozen=True)
class CrossEntropy:
    name: str = "cross_entropy"
    smoothing: float = 0.0

    def targets(self, logits: mx.array) -> mx.array:
        return mx.random.randint(0, logits.shape[1], logits.shape[:1])

    def ours(self, logits: mx.array, targets: mx.array) -> mx.array:
        return cross_entropy(logits, targets, None, -1, self.smoothing, "mean")

    def stock(self, logits: mx.array, targets: mx.array) -> mx.array:
        return nn.losses.cross_entropy(logits, targets, None, -1, self.smoothing, "mean")

    def exact(self, *arrays: _float64.Array) -> _float64.Answer:
        logits, targets, cotangent = arrays
        return _float64.cross_entropy(logits, targets, cotangent, self.smoothing)


@dataclass(frozen=True)
class KlFromLogits:
    name: str = "kl_div from logits"

    def targets(self, logits: mx.array) -> mx.array:
        return _scores(logits.shape, logits.dtype)

    def ours(self, logits: mx.array, targets: mx.array) -> mx.array:
        return kl_div(logits, targets, reduction="mean", space="logits")

    def stock(self, logits: mx.array, targets: mx.array) -> mx.array:
        log_q, log_p = (x - mx.logsumexp(x, -1, keepdims=True) for x in (logits, targets))
        return nn.losses.kl_div_loss(log_q, log_p, reduction="mean")

    def exact(self, *arrays: _float64.Array) -> _float64.Answer:
        logits, targets, cotangent = arrays
        return _float64.kl_div(logits, targets, cotangent, "logits", 0)


@dataclass(frozen=True)
class Case:
    loss: CrossEntropy | KlFromLogits
    shape: tuple[int, int]
    dtype: mx.Dtype


CASES = [
    Case(CrossEntropy(), (1024, 32000), mx.float32),
    Case(CrossEntropy(), (512, 128256), mx.bfloat16),
    Case(CrossEntropy("cross_entropy, smoothed", 0.1), (1024, 32000), mx.float32),
    Case(KlFromLogits(), (512, 32000), mx.float32),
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


def _check(case: Case, logits: mx.array, targets: mx.array, grad: mx.array) -> None:
    rows = mx.array([0, case.shape[0] - 1])
    samples = (_float64.to_numpy(x[rows]) for x in (logits, targets))
    want = case.loss.exact(*samples, np.full(2, 1 / case.shape[0]))
    errors = (
        _float64.loss_error(case.loss.ours(logits[rows], targets[rows]), want.loss.mean()),
        _float64.field_error(grad[rows], want.inputs_grad),
    )
    if max(errors) > 1:
        raise SystemExit(f"[bench] {case.loss.name} disagrees with float64, so it was not timed.")


def run(case: Case) -> Figures:
    logits = _scores(case.shape, case.dtype)
    targets = case.loss.targets(logits)
    mx.eval(logits, targets)
    ours, stock = mx.value_and_grad(case.loss.ours), mx.value_and_grad(case.loss.stock)
    _check(case, logits, targets, ours(logits, targets)[1])

    time, copy = measure.median_seconds([partial(ours, logits, targets), _copy_of(logits)], 31)
    # Stock MLX counts at its better, eager or compiled.
    stocks: list[measure.Work] = [partial(f, logits, targets) for f in (stock, mx.compile(stock))]
    stock_time = min(measure.median_seconds(stocks, 3))
    stock_peak = min(measure.peak_bytes(work()) for work in stocks)
    peak = measure.peak_bytes(ours(logits, targets))
    donated_peak = measure.peak_bytes(ours(measure.unshared_copy(logits), targets))
    return Figures(
        case.loss.name,
        case.shape,
        str(case.dtype).removeprefix("mlx.core."),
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
