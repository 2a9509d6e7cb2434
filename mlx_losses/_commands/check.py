"""`check`: every kernel on every device, against its plain formula in float64.

The kernels come from the extension's own catalog, so a new one is checked without a word here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx
import numpy as np

from .. import _accuracy, _core
from . import machine, measure

Shape = tuple[int, int]

# One thread, part of a simdgroup, a few simdgroups and a whole threadgroup to a row. Odd lengths
# leave most rows unaligned.
SHAPES = [(5, 11), (5, 203), (4, 3001), (3, 50257)]
CUT_ROW = (1, 2**19 + 9)
REPEATS = 10


@dataclass(frozen=True)
class Result:
    error: float  # As a multiple of the tolerance.
    repeatable: bool

    @property
    def passed(self) -> bool:
        return self.error <= 1 and self.repeatable


@cache
def _operands(shape: Shape, has_labels: bool) -> tuple[mx.array, mx.array]:
    """Values that every space admits and every float type holds exactly."""
    random = np.random.default_rng(0)
    inputs = random.integers(1, 256, shape) / 32
    inputs[1:2, -2] = 200  # A lost maximum overflows here.
    if has_labels:
        labels = random.integers(0, shape[1], shape[0])
        labels[2:3] = -1
        return mx.array(inputs), mx.array(labels)
    return mx.array(inputs), mx.array(random.integers(1, 256, shape) / 256)


def _loss(kernel: str, plain: bool) -> Callable[[mx.array, mx.array], mx.array]:
    """With every option on, on the default stream."""
    stream = mx.default_stream(mx.default_device())
    return partial(
        _core.apply, kernel, stream=stream, plain=plain, label_smoothing=0.125, eps=2**-10
    )


def _run(kernel: str, plain: bool, inputs: mx.array, targets: mx.array) -> list[mx.array]:
    """The loss and its gradients."""
    loss = _loss(kernel, plain)
    shape = loss(inputs, targets).shape
    cotangent = mx.array(np.random.default_rng(1).uniform(0.5, 1.5, shape))
    if targets.dtype == mx.int64:
        values, grads = mx.vjp(lambda x: loss(x, targets), [inputs], [cotangent])
    else:
        values, grads = mx.vjp(loss, [inputs, targets], [cotangent])
    return [*values, *grads]


@cache
def _exact(kernel: str, shape: Shape, has_labels: bool) -> list[_accuracy.Array]:
    with mx.stream(mx.Device(mx.cpu)):
        inputs, targets = _operands(shape, has_labels)
        targets = targets if has_labels else targets.astype(mx.float64)
        return [
            _accuracy.to_numpy(x) for x in _run(kernel, True, inputs.astype(mx.float64), targets)
        ]


def check_variant(variant: _core.Variant, shape: Shape, repeats: int) -> Result:
    """Once into new buffers, then `repeats` times in place, which must give the same bits."""
    has_labels = variant.target_type == mx.int64
    inputs, targets = _operands(shape, has_labels)
    inputs, targets = inputs.astype(variant.input_type), targets.astype(variant.target_type)
    loss, *grads = first = _run(variant.kernel, False, inputs, targets)
    alone = _loss(variant.kernel, False)(inputs, targets)

    want, *want_grads = _exact(variant.kernel, shape, has_labels)
    if loss.ndim == len(shape):
        errors = [_accuracy.field_error(x, want) for x in (loss, alone)]
    else:
        errors = [_accuracy.loss_error(x, want, _accuracy.KL_SLACK) for x in (loss, alone)]
    errors += map(_accuracy.field_error, grads, want_grads)

    def repeats_exactly() -> bool:
        again = _run(variant.kernel, False, *map(measure.unshared_copy, (inputs, targets)))
        return all(mx.array_equal(a, b) for a, b in zip(first, again, strict=True))

    return Result(max(errors), all(repeats_exactly() for _ in range(repeats)))


def cases(kernel: str) -> Iterator[tuple[_core.Variant, Shape]]:
    for variant in _core.gpu_variants():
        if variant.kernel == kernel:
            for shape in SHAPES:
                yield variant, shape
            if variant.input_type == mx.bfloat16 and variant.target_type != mx.float16:
                yield variant, CUT_ROW


def kernels() -> list[str]:
    return list(dict.fromkeys(variant.kernel for variant in _core.gpu_variants()))


def _report(device: str, kernel: str) -> bool:
    try:
        results = {case: check_variant(*case, REPEATS) for case in cases(kernel)}
    except RuntimeError as error:
        print(f"{device:<8}{kernel:<28}FAILED: {error}")
        return False
    worst = max(result.error for result in results.values())
    failures = [(case, result) for case, result in results.items() if not result.passed]
    print(
        f"{device:<8}{kernel:<28}{len(results):>5}{worst:>13.2f}  {'FAILED' if failures else 'ok'}",
        flush=True,
    )
    for (variant, shape), result in failures:
        race = "" if result.repeatable else ", and runs differ"
        print(f"    {variant.name()} {shape}: error {result.error:.3g}{race}")
    return not failures


def main() -> int:
    machine.show(machine.describe())
    print(f"{'device':<8}{'kernel':<28}cases  worst error")
    devices = {"cpu": mx.cpu} | ({"gpu": mx.gpu} if mx.default_device() == mx.gpu else {})
    passed = True
    for name, device in devices.items():
        with mx.stream(mx.Device(device)):
            passed &= all([_report(name, kernel) for kernel in kernels()])
    print("\nAn error of 1 is the tolerance; rounding to half precision alone comes close to it.")
    print(f"Each case ran {REPEATS + 1} times.")
    if not passed:
        print("Please report this output. Meanwhile, MLX_LOSSES_REFERENCE=1 avoids the kernels.")
    return 0 if passed else 1
