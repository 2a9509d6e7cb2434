"""What the commands around mlx-lm share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import mlx.core as mx

from .._arguments.call import Call


@contextmanager
def one_line_errors(call: Call) -> Iterator[None]:
    """Ends the command with the message, for the errors that `call` made. Others are faults."""
    try:
        yield
    except (ValueError, ImportError) as error:
        if str(error).startswith(f"[{call.function}] "):
            raise SystemExit(str(error)) from None
        raise


@contextmanager
def replaced(module: ModuleType, **functions: Any) -> Iterator[None]:
    """Replaces some of a module's functions for the length of a block."""
    originals = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(originals)


def say(message: str) -> None:
    """Prints once, however many ranks there are."""
    if mx.distributed.init().rank() == 0:
        print(message, flush=True)


def warn(call: Call, message: str) -> None:
    if mx.distributed.init().rank() == 0:
        print(f"[{call.function}] Warning: {message}", file=sys.stderr, flush=True)
