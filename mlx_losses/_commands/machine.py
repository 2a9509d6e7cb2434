"""What a report says about where it ran."""

import platform
from importlib.metadata import version

import mlx.core as mx

from .. import _core, _settings


def describe() -> dict[str, str]:
    cpu = mx.device_info(mx.Device(mx.cpu)).get("device_name", platform.machine())
    facts = {
        "mlx-losses": version("mlx-losses"),
        "mlx": version("mlx"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": f"{cpu}, {_core.instruction_sets()[0]}, {_settings.THREAD_COUNT} threads",
    }
    if mx.default_device() == mx.gpu:
        facts["gpu"] = str(mx.device_info()["device_name"])
    if _settings.use_reference():
        facts["settings"] = "MLX_LOSSES_REFERENCE=1"
    return facts


def show(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name:<12}{value}")
    print()
