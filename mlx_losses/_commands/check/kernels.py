"""Checks kernels on the default device, against their plain formulas in float64."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations, product

import mlx.core as mx
import numpy as np

from ... import _accuracy, _core
from .. import measure

Shape = tuple[int, int]

# One thread, part of a simdgroup, a few simdgroups and a whole threadgroup to a row. Odd lengths
# leave most rows unaligned.
SHAPES = [(5, 11), (5, 203), (4, 3001), (3, 50257)]
CUT_ROW = (1, 2**19 + 9)
REPEATS = 10


@dataclass(frozen=True)
class Setting:
    """The options of one case. Kernels branch on them, so each kernel goes through several."""

    spaces: tuple[str, ...] = ("logits", "logits")
    has_extras: bool = False
    smoothing: float = 0.125
    has_mask: bool = False

    def options(self) -> _core.Options:
        scalings = (
            [(0.75, 8.0, True), (1.5, 4.0, False)] if self.has_extras else [(1.0, 0.0, False)] * 2
        )
        inputs, targets = (
            _core.Side(_core.Space[space], *scaling)
            for space, scaling in zip(self.spaces, scalings, strict=True)
        )
        z_loss = 0.01 if self.smoothing else 0.0
        return _core.Options(
            1,
            inputs,
            targets,
            self.smoothing,
            z_loss,
            eps=2**-10,
            beta=0.25,
            has_mask=self.has_mask,
        )


def settings(kernel: str) -> list[Setting]:
    if kernel.startswith("kl_given"):
        given = [Setting(spaces) for spaces in product(("log_probs", "probs"), repeat=2)]
        return given if "elementwise" in kernel else [*given, replace(given[0], has_mask=True)]
    if kernel == "kl_mixed":
        pairs = [pair for pair in permutations(_core.Space.__members__, 2) if "logits" in pair]
        mixed = [Setting(pair, has_extras) for has_extras in (False, True) for pair in pairs]
        return [*mixed, replace(mixed[0], has_mask=True)]
    if kernel.endswith("_logits"):
        return [Setting(), Setting(has_extras=True), Setting(has_mask=True)]
    return [Setting(), Setting(has_extras=True), Setting(smoothing=0)]


@dataclass(frozen=True)
class Case:
    variant: _core.Variant
    shape: Shape
    setting: Setting

    def __str__(self) -> str:
        return f"{self.variant.name()} {self.shape} {self.setting}"


@dataclass(frozen=True)
class Result:
    error: float  # As a multiple of the tolerance.
    repeatable: bool

    @property
    def passed(self) -> bool:
        return self.error <= 1 and self.repeatable

    def __str__(self) -> str:
        return f"error {self.error:.3g}{'' if self.repeatable else ', and runs differ'}"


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


def _loss(kernel: str, setting: Setting, plain: bool, *operands: mx.array) -> mx.array:
    """On the default stream."""
    extras = []
    if setting.has_extras and "cross_entropy" in kernel:
        extras = [mx.array(np.random.default_rng(2).uniform(0.5, 2, operands[0].shape[-1]))]
    if setting.has_mask:
        extras = [mx.array(np.arange(len(operands[0])) != 2)]
    stream = mx.default_stream(mx.default_device())
    return _core.apply(kernel, [*operands, *extras], setting.options(), plain, stream)


def _run(kernel: str, setting: Setting, plain: bool, *operands: mx.array) -> list[mx.array]:
    """The loss and its gradients."""
    shape = _loss(kernel, setting, plain, *operands).shape
    cotangent = mx.array(np.random.default_rng(1).uniform(0.125, 0.375, shape))
    fixed = [x for x in operands if x.dtype == mx.int64]
    values, grads = mx.vjp(
        lambda *moving: _loss(kernel, setting, plain, *moving, *fixed),
        [x for x in operands if x.dtype != mx.int64],
        [cotangent],
    )
    return [*values, *grads]


@cache
def _exact(kernel: str, setting: Setting, shape: Shape, has_labels: bool) -> list[_accuracy.Array]:
    with mx.stream(mx.Device(mx.cpu)):
        inputs, targets = _operands(shape, has_labels)
        targets = targets if has_labels else targets.astype(mx.float64)
        results = _run(kernel, setting, True, inputs.astype(mx.float64), targets)
        return [_accuracy.to_numpy(x) for x in results]


def check_case(case: Case, repeats: int) -> Result:
    """Once into new buffers, then `repeats` times in place, which must give the same bits."""
    variant, kernel, setting = case.variant, case.variant.kernel, case.setting
    has_labels = variant.target_type == mx.int64
    inputs, targets = _operands(case.shape, has_labels)
    operands = inputs.astype(variant.input_type), targets.astype(variant.target_type)
    loss, *grads = first = _run(kernel, setting, False, *operands)
    alone = _loss(kernel, setting, False, *operands)

    want, *want_grads = _exact(kernel, setting, case.shape, has_labels)
    if kernel.endswith("elementwise"):
        errors = [_accuracy.field_error(x, want) for x in (loss, alone)]
    else:
        slack = 0 if kernel.endswith("cross_entropy") else _accuracy.SLACK
        errors = [_accuracy.loss_error(x, want, slack) for x in (loss, alone)]
    errors += map(_accuracy.field_error, grads, want_grads)

    def repeats_exactly() -> bool:
        again = _run(kernel, setting, False, *map(measure.unshared_copy, operands))
        return all(mx.array_equal(a, b) for a, b in zip(first, again, strict=True))

    return Result(max(errors), all(repeats_exactly() for _ in range(repeats)))


def cases(kernel: str) -> Iterator[Case]:
    """Every pair of types on every shape. The settings take turns, and pick lean variants too."""
    variants = [v for v in _core.gpu_variants() if v.kernel == kernel and not v.lean]
    choices = settings(kernel)
    for turn, shape in enumerate(SHAPES):
        for number, variant in enumerate(variants, turn):
            yield Case(variant, shape, choices[number % len(choices)])
    for variant, setting in zip(variants[-2:], choices, strict=False):
        yield Case(variant, CUT_ROW, setting)


def names() -> list[str]:
    return list(dict.fromkeys(variant.kernel for variant in _core.gpu_variants()))
