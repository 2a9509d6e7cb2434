"""`check`: the kernels, a chunked loss and our assumptions about MLX, on every device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from ... import _settings
from .. import machine
from . import assumptions, chunked, kernels
from .watchdog import watched

CURE = "please report this output. Meanwhile, MLX_LOSSES_REFERENCE=1 avoids the kernels."


@dataclass(frozen=True)
class Verdict:
    passed: bool
    figure: str = ""
    details: list[str] = field(default_factory=list)


def _kernel(kernel: str) -> Verdict:
    results = {}
    for case in kernels.cases(kernel):
        with watched():
            results[case] = kernels.check_case(case, kernels.REPEATS)
    worst = max(result.error for result in results.values())
    failures = [f"{case}: {result}" for case, result in results.items() if not result.passed]
    return Verdict(not failures, f"error {worst:.2f} in {len(results)} cases", failures)


@watched()
def _chunked_values(dtype: mx.Dtype) -> Verdict:
    error = chunked.value_error(dtype)
    return Verdict(error <= 1, f"error {error:.2f}")


@watched()
def _chunked_memory() -> Verdict:
    live = chunked.live_chunks()
    figure = f"{live:.1f} of {chunked.CHUNKS} chunks alive"
    return Verdict(live <= chunked.most_live_chunks(), figure)


@watched()
def _assumption(holds: Callable[[], bool]) -> Verdict:
    return Verdict(True) if holds() else Verdict(False, details=[f"Expected: {holds.__doc__}"])


def checks() -> dict[str, Callable[[], Verdict]]:
    return {
        **{kernel: partial(_kernel, kernel) for kernel in kernels.LOSSES},
        "chunks_in_float32": partial(_chunked_values, mx.float32),
        "chunks_in_bfloat16": partial(_chunked_values, mx.bfloat16),
        "chunks_save_memory": _chunked_memory,
        **{holds.__name__: partial(_assumption, holds) for holds in assumptions.ASSUMPTIONS},
    }


def _report(device: str, name: str, check: Callable[[], Verdict]) -> bool:
    # The name comes first, to show where a crash or a hang happened.
    print(f"{device:<8}{name:<28}", end="", flush=True)
    try:
        verdict = check()
    except Exception as error:  # With another MLX, anything may be raised.
        verdict = Verdict(False, details=[f"{type(error).__name__}: {error}"])
    print(f"{verdict.figure:<26}{'ok' if verdict.passed else 'FAILED'}", flush=True)
    for detail in verdict.details:
        print(f"    {detail}")
    return verdict.passed


def main() -> int:
    machine.show(machine.describe())
    # After a crash or a timeout, nothing more can be printed.
    print(f"If this crashes or times out, {CURE}\n")
    print(f"{'device':<8}{'check':<28}found")
    devices = {"cpu": mx.cpu} | ({"gpu": mx.gpu} if machine.uses_gpu() else {})
    passed = True
    for name, device in devices.items():
        with mx.stream(mx.Device(device)), _settings.kernels_on():
            passed &= all([_report(name, *check) for check in checks().items()])
    print("\nAn error of 1 is the tolerance; rounding to half precision alone comes close to it.")
    print(f"Each case of a kernel ran {kernels.REPEATS + 1} times.")
    if not passed:
        print(f"A check failed, so {CURE}")
    return 0 if passed else 1
