"""Runs the checks of some parts in a child process, which may crash or hang without harm.

A child is also outside whatever transform its parent is tracing, so it can evaluate.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .parts import Part
from .store import Verdict

# For one check. It is enough for a GPU to compile a kernel on a busy machine.
SECONDS = 120

# Starts each line that the child writes for its parent. Other lines may explain a crash.
MARK = "\x1e"
_PROGRAM = "import sys; sys.path[:] = {}; from mlx_losses._proof.checks import serve; serve()"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGTRAP)
_SHOWN_LINES = 12


class Outcome(NamedTuple):
    """What one check of a part found."""

    part: Part
    check: str
    verdict: Verdict
    error: float | None = None  # As a multiple of the tolerance.


class CannotStart(Exception):
    """Says why no check could run."""


def hold(
    parts: list[Part], sound: list[Part], show: Callable[[Outcome], None] = lambda _: None
) -> dict[Part, Verdict]:
    """Tries each part in turn. Its checks may use the `sound` parts, and those that have passed."""
    verdicts: dict[Part, Verdict] = {}
    while left := [part for part in parts if part not in verdicts]:
        passed = [part for part, verdict in verdicts.items() if verdict.fault is None]
        for outcome in _outcomes(left, [*sound, *passed]):
            show(outcome)
            if verdicts.get(outcome.part, Verdict()).fault is None:
                verdicts[outcome.part] = outcome.verdict
    return verdicts


def _outcomes(parts: list[Part], sound: list[Part]) -> Iterator[Outcome]:
    """Yields what one child finds. It ends after the first part that fails."""
    running: tuple[Part, str] | None = None
    has_begun, said = False, []
    with _child({"parts": parts, "sound": sound, "seconds": SECONDS}) as (process, lines):
        try:
            while (line := lines.get(timeout=SECONDS)) is not None:
                before, mark, message = line.partition(MARK)
                if not mark:
                    said.append(before)
                elif running is None:
                    part, check = json.loads(message)
                    running, has_begun, said = (Part(*part), check), True, []
                else:
                    verdict, error = json.loads(message)
                    yield Outcome(*running, Verdict(*verdict), error)
                    running = None
            status = process.wait(SECONDS)
        except (queue.Empty, subprocess.TimeoutExpired):
            verdict = Verdict(f"It gave no result in {SECONDS} seconds.", is_lasting=False)
        else:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_words = "".join(said[:_SHOWN_LINES])
            verdict = Verdict(
                f"Its process ended: {how}.\n{last_words}".strip(), -status in _CRASHES
            )
    if running:
        yield Outcome(*running, verdict)
    elif not has_begun:
        raise CannotStart(verdict.fault)


@contextmanager
def _child(order: object) -> Iterator[tuple["subprocess.Popen[str]", "queue.Queue[str | None]"]]:
    """Starts a child that imports this very package. Yields it, and the lines that it writes."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise CannotStart("This program has no Python interpreter to start.")
    program = _PROGRAM.format([str(folder) for folder in sys.path])
    options = ["-X", "faulthandler", *["-S"] * sys.flags.no_site]
    # An M5 and CUDA would multiply float32 with fewer digits than the checks ask for.
    settings = {"MLX_LOSSES_REFERENCE": "0", "MLX_LOSSES_NO_KERNELS": "0", "MLX_ENABLE_TF32": "0"}
    try:
        process = subprocess.Popen(
            [sys.executable, *options, "-c", program, json.dumps(order)],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise CannotStart(str(error)) from None
    lines: queue.Queue[str | None] = queue.Queue()

    def listen() -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                lines.put(line)
        lines.put(None)
        process.wait()

    # A thread, since a process that hangs in a GPU's driver may outlive even a kill.
    threading.Thread(target=listen, daemon=True).start()
    try:
        yield process, lines
    finally:
        process.kill()
