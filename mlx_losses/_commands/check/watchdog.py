"""Turns a hang inside MLX, which no exception can interrupt, into a message."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Enough for a GPU to compile several kernels on a busy machine.
SECONDS = 120


@contextmanager
def watched(message: str) -> Iterator[None]:
    """Ends the process with `message` if the block takes too long."""

    def give_up() -> None:
        print(f"\nNo result after {SECONDS} seconds. {message}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
