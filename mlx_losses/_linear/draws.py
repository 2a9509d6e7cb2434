"""Lets a module with dropout see the same random numbers in each pass.

Only such a module should come here. Once a thread has touched MLX's random state, MLX aborts the
process if that thread is still ending when Python exits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import mlx.core as mx

from .. import _core


def _key() -> mx.array:
    random: Any = mx.random
    key: mx.array = random.state[0]
    return key


def position() -> mx.array:
    """Where MLX's global random sequence stands."""
    return copy(_key())


@contextmanager
def again(start: mx.array) -> Iterator[None]:
    """Draws from `start`, and then lets the sequence go on as if nothing had been drawn."""
    resume = position()
    _core.rebind(_key(), start)
    try:
        yield
    finally:
        _core.rebind(_key(), resume)
