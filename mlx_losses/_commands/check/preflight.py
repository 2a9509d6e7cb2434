"""The short check before a fine-tune: only the kernels that its loss will launch."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from ... import _core
from ..._linear import draws
from . import chunked, kernels
from .watchdog import watched

_CURE = (
    "Set MLX_LOSSES_REFERENCE=1 to train with plain MLX ops, which need more memory, and please "
    "report the output of `python -m mlx_losses check`."
)
_ROWS, _REPEATS = 4, 2


def _cases(model: Any, loss: Callable[..., Any]) -> list[kernels.Case]:
    """The loss's graph shows each kernel, its types and its classes. Nothing is evaluated."""
    batch, lengths = mx.zeros((1, 3), mx.int32), mx.array([[0, 3]])
    with draws.again(draws.position()):
        value, _ = loss(model, batch, lengths)
    launches = {(v.name(), classes): v for v, classes in _core.kernels_under(value)}
    return [
        kernels.Case(variant, (_ROWS, classes), setting)
        for (_, classes), variant in launches.items()
        for setting in kernels.settings(variant.kernel)
        if setting.has_extras != variant.lean
    ]


def _faults(cases: list[kernels.Case]) -> Iterator[str]:
    for case in cases:
        if not (result := kernels.check_case(case, _REPEATS)).passed:
            yield f"The kernel {case.variant.name()} is wrong on this device ({result})."
    if cases and not (error := chunked.value_error(cases[0].variant.input_type)) <= 1:
        yield f"A chunked loss is wrong on this device (error {error:.3g})."


def check_or_exit(model: Any, loss: Callable[..., Any]) -> None:
    """`loss` comes from `lm.make_loss`."""
    try:
        with watched(f"[lora] The check of the GPU's kernels hangs. {_CURE}"):
            fault = next(_faults(_cases(model, loss)), None)
    except RuntimeError as error:
        fault = str(error)
    if fault:
        raise SystemExit(f"[lora] {fault}\n{_CURE}")
