"""A run and its folder: whether it starts anew or goes on, and what it may replace there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import _ranks
from .._arguments.call import Call
from .._files.writing import Inputs
from .._lm.weights import flat
from .checkpoint import NAME, Checkpoint, Progress
from .output import METRICS, Output
from .settings import Settings


class Run:
    """Making one checks the output folder. `continues` says that its weights come from there."""

    def __init__(
        self,
        call: Call,
        settings: Settings,
        output: Output,
        inputs: Inputs,
        outdated: list[str],
        continues: bool = False,
    ) -> None:
        """`outdated` are the patterns of an earlier result's files that must not outlive it."""
        self._call, self.settings, self.output = call, settings, output
        self._may_restart = settings.args.overwrite or continues
        output.check(inputs, self._may_restart or settings.checkpoint is not None)
        self.resumed: Checkpoint | None = None
        # These go into every checkpoint.
        self.notes: dict[str, Any] = {}
        self.arrays: dict[str, mx.array] = {}
        self._identity: dict[str, Any] = {}
        self._outdated = [] if continues else outdated
        # An earlier result keeps its log for as long as it stays itself.
        self._owns_log = not output.held()

    def identify(self, contents: dict[str, str | None], notes: dict[str, Any]) -> None:
        """Decides whether the run goes on. `contents` has a fingerprint of each input, by name."""
        call, found, args = self._call, self.settings.checkpoint, self.settings.args
        self._identity = {"the command": call.function, **self.settings.fixed, **contents}
        self.notes = notes
        differing = [
            k for k, v in self._identity.items() if found and found.identity.get(k, v) != v
        ]
        if found and not differing:
            self._resume(found)
        elif found and not self._may_restart:
            key = differing[0]
            how = f"was {found.identity[key]!r}, and is {self._identity[key]!r}"
            raise call.error(
                f"--resume cannot go on from {self.output.path / NAME}: {key} "
                f"{'differs' if key in contents else how}. Pass --overwrite to start anew."
            )
        elif args.resume:
            _ranks.say(f"{self.output} has no checkpoint of this run, so it starts at step 0.")
        step = self.resumed.progress.step if self.resumed else 0
        (total,) = _ranks.add_up([step])
        if _ranks.add_up([total != step * _ranks.group().size()])[0]:
            raise call.error(f"The ranks have different checkpoints. Copy {NAME} to each machine.")

    def _resume(self, checkpoint: Checkpoint) -> None:
        if (step := checkpoint.progress.step) > (iters := self.settings.args.iters):
            raise self._call.error(f"--iters is {iters}, and the checkpoint is at step {step}.")
        self.resumed, self.notes = checkpoint, checkpoint.notes
        _ranks.say(f"Going on from step {step}.")

    def checkpoint(self, progress: Progress, trees: dict[str, Any]) -> Checkpoint:
        arrays = flat(trees) | self.arrays
        return Checkpoint(self.settings.to_save, self._identity, self.notes, progress, arrays)

    def log(self, metrics: list[str]) -> None:
        if self._owns_log or self.resumed:
            self.output.log(metrics)

    def save(
        self,
        write_result: Callable[[Path], None] | None,
        checkpoint: Checkpoint | None,
        metrics: list[str],
    ) -> None:
        """Saves the result, the checkpoint or both. The first result replaces an earlier one."""

        def write(folder: Path) -> None:
            if checkpoint:
                checkpoint.write(folder)
            if write_result:
                write_result(folder)
                (folder / METRICS).write_text("".join(metrics))

        is_first_result = write_result is not None and not self.notes.get("has_result")
        outdated = self.output.held(*self._outdated) if is_first_result and self._outdated else []
        if write_result:
            self.notes["has_result"] = self._owns_log = True
        self.output.save(write, outdated)
