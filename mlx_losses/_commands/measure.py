"""Time and peak memory of MLX work."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    """Of one call. A GPU gets several queued, which hides the time to launch them."""
    calls = 5 if mx.default_device() == mx.gpu else 1
    mx.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        mx.async_eval(work())
    mx.synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(works: list[Work], rounds: int) -> list[float]:
    """After a warm-up. They take turns, so that a busy machine slows them alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def peak_bytes(pending: Any) -> int:
    """What evaluating these arrays needs, beyond what is alive already."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(pending)
    return max(mx.get_peak_memory() - before, 0)


def unshared_copy(x: mx.array) -> mx.array:
    """Like a model's logits, which nothing but the loss holds."""
    copy = x * 1
    mx.eval(copy)
    mx.synchronize()
    return copy
