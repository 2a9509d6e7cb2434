"""What a report says about where it ran."""

import ctypes
import platform
import sys

import mlx.core as mx

from .. import __version__, _build, _core, _settings


def _blas() -> str:
    """The one that MLX's CPU matmul reaches. On Linux, a preloaded one wins."""
    if sys.platform == "darwin":
        return "Accelerate"
    config = getattr(ctypes.CDLL(None), "openblas_get_config", None)
    if config is None:
        return "MLX's own (reference BLAS)"
    config.restype = ctypes.c_char_p
    return " ".join(config().decode().split()[:2])


def uses_gpu() -> bool:
    return mx.default_device() == mx.gpu


def describe() -> dict[str, str]:
    cpu = mx.device_info(mx.Device(mx.cpu)).get("device_name", platform.machine())
    facts = {
        "mlx-losses": __version__,
        "mlx": _build.MLX_VERSION,
        "build": f"{_build.COMPILER}, nanobind {_build.NANOBIND_VERSION}",
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": f"{cpu}, {_core.instruction_sets()[0]}, {_settings.THREAD_COUNT} threads",
        "blas": _blas(),
    }
    if uses_gpu():
        facts["gpu"] = str(mx.device_info()["device_name"])
    if _settings.use_reference():
        facts["settings"] = "MLX_LOSSES_REFERENCE=1"
    return facts


def show(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name:<12}{value}")
    print()
