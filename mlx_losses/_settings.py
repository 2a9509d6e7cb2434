"""The environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from . import _core


def use_reference() -> bool:
    """Reads `MLX_LOSSES_REFERENCE`, anew at each call, so that a program can switch it."""
    value = os.environ.get("MLX_LOSSES_REFERENCE", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"[mlx_losses] MLX_LOSSES_REFERENCE must be 0 or 1, not {value!r}.")
    return value == "1"


@contextmanager
def kernels_on() -> Iterator[None]:
    """Sets `MLX_LOSSES_REFERENCE` aside for a block."""
    value = os.environ.pop("MLX_LOSSES_REFERENCE", None)
    try:
        yield
    finally:
        if value is not None:
            os.environ["MLX_LOSSES_REFERENCE"] = value


def _read_thread_count() -> int:
    value = os.environ.get("MLX_LOSSES_THREADS", "")
    if not value:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    if not value.isdecimal() or not 1 <= int(value) <= 4096:
        raise ValueError(
            f"[mlx_losses] MLX_LOSSES_THREADS must be a whole number from 1 to 4096, not {value!r}."
        )
    return int(value)


THREAD_COUNT = _read_thread_count()
_core.set_thread_count(THREAD_COUNT)
