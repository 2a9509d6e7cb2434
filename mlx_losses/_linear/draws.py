"""Lets a module with dropout see the same random numbers in each pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx


def _key() -> mx.array:
    random: Any = mx.random
    key: mx.array = random.state[0]
    return key


def position() -> mx.array:
    """Where MLX's global random sequence stands."""
    return mx.array(_key())


@contextmanager
def again(start: mx.array) -> Iterator[None]:
    """Draws from `start`, and then lets the sequence go on as if nothing had been drawn."""
    resume = position()
    _key()[...] = start
    try:
        yield
    finally:
        _key()[...] = resume
