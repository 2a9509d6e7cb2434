"""Ends a process that hangs inside MLX, where no exception can interrupt it."""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager

# Enough for a GPU to compile several kernels on a busy machine.
SECONDS = 120
_STDERR = 2


@contextmanager
def watched() -> Iterator[None]:
    """If the block takes too long, prints "Timeout" and each thread's place, and exits with 1."""
    faulthandler.dump_traceback_later(SECONDS, exit=True, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
