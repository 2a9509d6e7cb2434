"""The short check before a command's real work: only the kernels that its loss will launch."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from ... import _core
from ..._training.batches import Batch
from ..._training.step import Loss
from .. import machine
from . import chunked, kernels
from .watchdog import watched

_WAY_OUT = "set MLX_LOSSES_REFERENCE=1 to run on ordinary MLX ops, which need more memory"
_CURE = f"Please report the output of `python -m mlx_losses check`, and {_WAY_OUT}."
_ROWS, _REPEATS = 4, 2


def _cases(loss: mx.array) -> list[kernels.Case]:
    """Reads each kernel, its types and its classes from the loss's graph, unevaluated."""
    launches = {(v.name(), classes): v for v, classes in _core.kernels_under(loss)}
    return [
        kernels.Case(variant, (_ROWS, classes), setting)
        for (_, classes), variant in launches.items()
        for setting in kernels.settings(variant.kernel)
        if setting.has_softcap != variant.is_fast_path
    ]


def _faults(cases: list[kernels.Case]) -> Iterator[str]:
    for case in cases:
        if not (result := kernels.check_case(case, _REPEATS)).passed:
            yield f"The kernel {case.variant.name()} is wrong on this device ({result})."
    if cases and not (error := chunked.value_error(cases[0].variant.input_type)) <= 1:
        yield f"A chunked loss is wrong on this device (error {error:.3g})."


def check_or_exit(command: str, loss: mx.array) -> None:
    """Exits if a kernel that `loss` needs is wrong or hangs. `loss` must not be evaluated yet."""
    print(f"Checking the GPU's kernels. If that times out, {_WAY_OUT}.", flush=True)
    try:
        with watched():
            fault = next(_faults(_cases(loss)), None)
    except RuntimeError as error:
        fault = str(error)
    if fault:
        raise SystemExit(f"[{command}] {fault}\n{_CURE}")


def check_on_a_gpu(command: str, model: Any, loss: Loss, batch: Batch) -> None:
    """Checks the kernels of a training loss, if this machine has a GPU."""
    if machine.uses_gpu():
        model.eval()  # So that dropout draws no numbers.
        check_or_exit(command, loss(*batch.arguments())["loss"])
