"""`dwq`: mlx-lm's distilled weight quantization, without whole logits.

mlx-lm's own command runs, with a few of its functions replaced. Its loss does this:

    targets = target_fn(batch)
    mx.eval(targets)
    kl_div_loss(scale * model(batch), scale * targets)

So our `target_fn` gives a `_Targets`, which holds no logits, and our `kl_div_loss` reads the
student's head from its unevaluated first argument.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from .. import LazyLogits, kl_div, lazy, top_k_kl_div
from .._arguments.call import Call
from .._chunked.rows import map_rows
from .._lazy.logits import read_logits
from .._lm.checkpoint import Checkpoint
from .._lm.logits import evaluate_hidden_states
from .._lm.package import import_mlx_lm, progress
from .._teacher_cache.cache import Passage, TeacherCache
from . import machine
from .check import preflight
from .common import one_line_errors, replaced

_BITS, _GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)
_STORED_CLASSES = 1024  # In mlx-lm's files of targets.


def main(arguments: list[str]) -> int:
    call = Call("dwq")
    with one_line_errors(call):
        dwq = import_mlx_lm(call, "quant.dwq")
        hooks = _Hooks(call, dwq, arguments)
        names = "load_data load compute_dwq_targets dwq_quantize iterate_batches kl_div_loss"
        with replaced(
            dwq,
            argparse=SimpleNamespace(ArgumentParser=hooks.make_parser),
            **{name: getattr(hooks, name) for name in names.split()},
        ):
            dwq.main()
    return 0


@dataclass(frozen=True)
class _Targets:
    """The teacher's logits, unevaluated, or else only those of the classes in `indices`."""

    logits: mx.array
    indices: mx.array | None
    counted: mx.array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    def __rmul__(self, scale: float) -> "_Targets":
        return replace(self, logits=scale * self.logits)


class _Hooks:
    """Takes the place of the functions of these names in mlx-lm's command."""

    def __init__(self, call: Call, dwq: Any, arguments: list[str]) -> None:
        self._call, self._stock, self._arguments = call, SimpleNamespace(**vars(dwq)), arguments
        self._args = argparse.Namespace()
        self._cache: TeacherCache | None = None
        self._teacher: Any = None
        self._lengths = mx.array([])  # Of the latest batch.
        self._is_checked = not machine.uses_gpu()

    def make_parser(self) -> Any:
        parser = argparse.ArgumentParser(prog="python -m mlx_losses dwq")
        parser.add_argument(
            "--teacher-cache",
            metavar="DIR",
            help="Store the teacher's hidden states here, and train without it in memory.",
        )

        def parse_args() -> argparse.Namespace:
            self._args = parser.parse_args(self._arguments)
            self._check_options()
            return self._args

        return SimpleNamespace(add_argument=parser.add_argument, parse_args=parse_args)

    def _check_options(self) -> None:
        call, args = self._call, self._args
        for name, least in [
            ("batch_size", 1),
            ("num_samples", args.batch_size),
            ("max_seq_length", 2),
        ]:
            if (value := getattr(args, name)) < least:
                raise call.error(
                    f"--{name.replace('_', '-')} must be at least {least}, not {value}."
                )
        if args.teacher_cache and (args.target_dir or args.pipeline):
            raise call.error("--teacher-cache cannot go with --target-dir or --pipeline.")
        for flag, value, choices in [
            ("--bits", args.bits, _BITS),
            ("--group-size", args.group_size, _GROUP_SIZES),
        ]:
            if not args.quantized_model and value not in choices:
                raise call.error(f"{flag} must be one of {choices}, not {value}.")
        student = teacher = Checkpoint(call, "--model", args.model, args.trust_remote_code)
        if args.quantized_model:
            student = replace(teacher, flag="--quantized-model", name=args.quantized_model)
            if not student.config.keys() & {"quantization", "quantization_config"}:
                raise call.error(f"{student} is not quantized.")
        # With stored targets, mlx-lm may need only the teacher's tokenizer, and fetch no weights.
        if not args.target_dir:
            teacher.vocabulary.check_agrees(call, student.vocabulary)
        if args.teacher_cache:
            self._cache = TeacherCache(call, Path(args.teacher_cache), teacher, "--model")

    def load_data(self, *arguments: Any) -> Any:
        """Also fills the cache, as mlx-lm has not loaded any model yet."""
        train, valid = self._stock.load_data(*arguments)
        if self._cache:
            longest = self._args.max_seq_length - 1
            self._cache.fill([Passage.of(tokens[:longest]) for tokens, _ in [*valid, *train]])
        return train, valid

    def load(self, name: str, **keywords: Any) -> Any:
        loaded = self._stock.load(name, **keywords)
        if self._cache and self._teacher is None:
            self._teacher = loaded[0]
        return loaded

    def compute_dwq_targets(
        self, model: Any, folder: Path, train_data: Any, valid_data: Any, **settings: Any
    ) -> None:
        """Writes the files that mlx-lm writes, from a chunk of logits at a time."""
        is_first_rank = mx.distributed.init().rank() == 0
        for split, data in [("valid", valid_data), ("train", train_data)]:
            batches = self._stock.iterate_batches(data, **settings)
            count = len(data) // settings["batch_size"]
            for number, (batch, _) in enumerate(progress(batches, f"Targets for {split}", count)):
                mx.eval(best := self._best_classes(lazy(model(batch[:, :-1]))))
                if is_first_rank:
                    (folder / split).mkdir(parents=True, exist_ok=True)
                    mx.save_safetensors(folder / split / f"{number:010d}.safetensors", best)

    def _best_classes(self, logits: LazyLogits) -> dict[str, mx.array]:
        count = min(_STORED_CLASSES, logits.shape[-1])

        def best(rows: mx.array) -> list[mx.array]:
            # A copy, since a slice would keep the indices of the whole chunk alive.
            indices = mx.contiguous(mx.argpartition(rows, -count, -1)[..., -count:])
            return [mx.take_along_axis(rows, indices, -1), indices]

        found = map_rows(self._call, best, [read_logits(self._call, "logits", logits)], None)
        return dict(zip(("logits", "indices"), found, strict=True))

    def dwq_quantize(self, model: Any, target_fn: Any, *arguments: Any, **keywords: Any) -> None:
        if self._teacher is not None:
            self._teacher.clear()  # mlx-lm holds on to it, but the cache has all that is needed.

        def targets(inputs: mx.array, number: int, split: str) -> _Targets:
            ends = self._lengths[:, 1:]
            counted = mx.arange(1, 1 + inputs.shape[1]) < ends
            if self._cache:
                states = self._cache.hidden_of_batch(
                    inputs, [0] * len(inputs), np.array(ends[:, 0])
                )
                return _Targets(self._cache.head(states), None, counted)
            found = target_fn(inputs, number, split)
            if isinstance(found, tuple):
                return _Targets(*self._checked_file(found, inputs), counted)
            evaluate_hidden_states(self._call, found)
            return _Targets(found, None, counted)

        self._stock.dwq_quantize(model, targets, *arguments, **keywords)

    def _checked_file(self, found: Any, inputs: mx.array) -> tuple[mx.array, mx.array]:
        logits, indices = found
        if logits.shape[:-1] != inputs.shape:
            raise self._call.error(
                f"--target-dir {self._args.target_dir} holds targets of shape {logits.shape} for a "
                f"batch of shape {inputs.shape}. They were made with other data or other flags."
            )
        return logits, indices

    def iterate_batches(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        for batch, lengths in self._stock.iterate_batches(*arguments, **keywords):
            self._lengths = lengths
            yield batch, lengths

    def kl_div_loss(self, logits: mx.array, targets: _Targets) -> mx.array:
        if targets.indices is None:
            teacher = lazy(mx.stop_gradient(targets.logits))
            losses = kl_div(lazy(logits), teacher, space="logits", mask=targets.counted)
        else:
            entries = targets.indices, targets.logits
            losses = top_k_kl_div(lazy(logits), *entries, tail="renormalize", mask=targets.counted)
        if not self._is_checked:
            self._is_checked = True
            preflight.check_or_exit("dwq", losses)
        return losses
