"""`kld`: how far each model's predictions are from a reference model's, by exact KL divergence.

The reference runs first, into a teacher cache. Then each model runs alone, beside that cache.
"""

import argparse
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import mlx.core as mx
import numpy as np

from ... import LazyLogits, compare
from ..._accuracy import Array
from ..._arguments.call import Call
from ..._arguments.hints import Hints
from ..._files.writing import replace_file, spare_inputs
from ..._lazy.logits import LogitsGraph
from ..._lm.logits import logits_of, new_kv_cache
from ..._lm.model_folder import ModelFolder
from ..._lm.package import progress
from ..._lm.vocabulary import shared_classes
from ..._teacher_cache.folder import Folder
from . import report
from .reference import Reference
from .statistics import Fields, summarize
from .text import Windows


def main(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        _run(Call("kld"), args, Path(scratch))
    return 0


def _run(call: Call, args: argparse.Namespace, scratch: Path) -> None:
    _check_options(call, args)
    models = [ModelFolder(call, "--model", name, args.trust_remote_code) for name in args.model]
    reference = Reference(call, args, models[0], scratch)
    cache, every_model = reference.cache, [*filter(None, [reference.source]), *models]
    _check_outputs(call, args, every_model)
    for model in every_model:
        cache.vocabulary.check_agrees(call, model.vocabulary)
        model.warn_if_too_long(args.context, f"--context is {args.context}")
    windows = reference.cut_text()
    shared = [_shared_classes(call, model, reference, windows) for model in models]

    reference_logits = reference.prepare(windows)
    print(report.heading(cache.model, windows), flush=True)
    results, faults = [], []
    for model, classes in zip(models, shared, strict=True):
        uses_kv_cache = model.needs_kv_cache and not reference.is_outdated
        fields = _score(call, model, uses_kv_cache, reference_logits, classes, windows)
        gc.collect()
        results.append(
            {"model": model.name, "reference": cache.model, "bytes": model.weight_bytes}
            | summarize(fields, windows)
        )
        print(report.describe(results[-1]), flush=True)
        for name, field in [(model, "prediction"), ("The reference", "reference_prediction")]:
            if count := (fields[field] < 0).sum():
                faults.append(f"{name} gives NaN at {count} of {fields[field].size} positions.")
        if args.json:  # After each model, so that a failure of the next loses nothing.
            _write(call, args.json, lambda file: file.write(report.as_json(results).encode()))
    if len(results) > 1:
        print(report.table(results))
    if args.plot:
        _write(call, args.plot, lambda file: report.plot(results, file, args.plot.suffix))
    if faults:
        raise call.error(" ".join(dict.fromkeys(faults)))


def _check_options(call: Call, args: argparse.Namespace) -> None:
    if not (args.reference or args.cache):
        raise call.error("Pass --reference, or the --cache of an earlier run.")
    for flag, value, least in [("--context", args.context, 3), ("--chunks", args.chunks, 1)]:
        if value is not None and value < least:
            raise call.error(f"{flag} must be at least {least}, not {value}.")
    for flag, path in [("--json", args.json), ("--plot", args.plot)]:
        if path and (path.is_dir() or not path.resolve().parent.is_dir()):
            raise call.error(f"{flag} needs a file in a folder that exists, not {path}.")
    if args.plot:
        report.check_can_plot(call, args.plot)


def _check_outputs(call: Call, args: argparse.Namespace, models: list[ModelFolder]) -> None:
    inputs = {str(model): [f for f in model.files if not report.is_report(f)] for model in models}
    inputs |= {
        "the text": [args.text],
        "--cache": Folder(call, args.cache).files if args.cache else [],
    }
    for flag, path in [("--json", args.json), ("--plot", args.plot)]:
        if path:
            spare_inputs(call, f"{flag} {path}", [path], inputs)
            inputs[flag] = [path]
            with call.explaining(f"{path} cannot be written"):
                if path.is_file() or not path.exists():
                    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def _shared_classes(
    call: Call, model: ModelFolder, reference: Reference, windows: Windows
) -> int | None:
    """Returns how many classes are compared, if not all. They must cover the text."""
    cache = reference.cache
    classes = shared_classes(call, cache.vocabulary, cache.classes, model.vocabulary, model.classes)
    if (largest := int(windows.tokens.max())) >= (count := classes or model.classes):
        raise call.error(
            f"The text has the token {windows.decode(largest)!r}, with id {largest}, and {model} "
            f"shares only {count} classes with the reference."
        )
    return classes


def _write(call: Call, path: Path, write: Callable[[BinaryIO], object]) -> None:
    with call.explaining(f"{path} cannot be written"):
        replace_file(path, write)


def _score(
    call: Call,
    source: ModelFolder,
    uses_kv_cache: bool,
    reference_logits: Callable[[Array], mx.array],
    classes: int | None,
    windows: Windows,
) -> Fields:
    """Loads one model, and returns each field of `compare` for every counted token."""
    model = source.load()
    comparisons: list[Fields] = []
    for tokens in progress(windows.tokens, source.name):
        inputs, targets = tokens[:-1], tokens[windows.start + 1 :]
        kv_cache = new_kv_cache(call, model, uses_kv_cache)
        logits = logits_of(call, str(source), model, mx.array(inputs[None]), kv_cache)
        both = logits[0, windows.start :], reference_logits(inputs)
        own, theirs = (LazyLogits(LogitsGraph.read(call, x[:, :classes], Hints())) for x in both)
        comparison = compare(own, theirs, targets)
        mx.eval(comparison)
        comparisons.append({name: np.array(x, np.float64) for name, x in vars(comparison).items()})
    return {name: np.stack([each[name] for each in comparisons]) for name in comparisons[0]}
