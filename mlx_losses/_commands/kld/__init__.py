"""`kld`: how far each model's predictions are from a reference model's, by exact KL divergence.

The reference runs first, into a teacher cache. Then each model runs alone, beside that cache.
"""

import argparse
import gc
import tempfile
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import numpy as np

from ... import compare, lazy
from ..._arguments.call import Call
from ..._lm.checkpoint import Checkpoint
from ..._lm.logits import count_classes, logits_of
from ..._lm.package import progress
from ..._lm.vocabulary import shared_classes
from ..._teacher_cache.cache import Passage, TeacherCache
from .. import machine
from ..check import preflight
from ..common import one_line_errors, warn
from . import report
from .statistics import Fields, summarize
from .text import Chunks, read_text


def main(args: argparse.Namespace) -> int:
    call = Call("kld")
    scratch = nullcontext(args.cache) if args.cache else tempfile.TemporaryDirectory()
    with one_line_errors(call), scratch as folder:
        _run(call, args, Path(folder))
    return 0


def _run(call: Call, args: argparse.Namespace, folder: Path) -> None:
    _check_options(call, args)
    text = read_text(call, args.text)
    reference = None
    if args.reference:
        reference = Checkpoint(call, "--reference", args.reference, args.trust_remote_code)
    models = [Checkpoint(call, "--model", name, args.trust_remote_code) for name in args.model]
    cache = TeacherCache(call, folder, reference, "--reference")
    for model in models:
        cache.vocabulary.check_agrees(call, model.vocabulary)
        _warn_of_length(call, model, args.context)
    tokenizer = (reference or models[0]).tokenizer
    chunks = Chunks.cut(call, tokenizer, text, args.text, args.context, args.chunks)

    cache.fill([Passage.of(tokens[:-1], chunks.start) for tokens in chunks.tokens])
    print(report.heading(cache.model, chunks), flush=True)
    results = []
    for model in models:
        fields = _score(call, model, cache, chunks)
        gc.collect()
        results.append(
            {"model": model.name, "reference": cache.model, "bytes": model.weight_bytes}
            | summarize(fields, chunks)
        )
        print(report.describe(results[-1]), flush=True)
        if args.json:  # After each model, so that a failure of the next loses nothing.
            args.json.write_text(report.as_json(results))
    if len(results) > 1:
        print(report.table(results))
    if args.plot:
        report.plot(results, args.plot)


def _check_options(call: Call, args: argparse.Namespace) -> None:
    if not (args.reference or args.cache):
        raise call.error("Pass --reference, or the --cache of an earlier run.")
    for flag, value, least in [("--context", args.context, 3), ("--chunks", args.chunks, 1)]:
        if value is not None and value < least:
            raise call.error(f"{flag} must be at least {least}, not {value}.")
    for flag, path in [("--json", args.json), ("--plot", args.plot)]:
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise call.error(f"{flag} needs a file in a folder that exists, not {path}.")
        if path and path.resolve() == args.text.resolve():
            raise call.error(f"{flag} would overwrite the text, {path}.")
    if args.plot:
        report.check_can_plot(call, args.plot)


def _warn_of_length(call: Call, model: Checkpoint, context: int) -> None:
    longest = model.config.get("n_positions") or model.config.get("max_position_embeddings")
    if isinstance(longest, int) and context > longest:
        warn(call, f"{model} was made for at most {longest} tokens, and --context is {context}.")


def _score(call: Call, checkpoint: Checkpoint, cache: TeacherCache, chunks: Chunks) -> Fields:
    """Loads one model, and returns each field of `compare` for every counted token."""
    model, head = checkpoint.load(), cache.head
    width = count_classes(call, model)
    classes = shared_classes(call, cache.vocabulary, head.classes, checkpoint.vocabulary, width)
    comparisons: list[Fields] = []
    for tokens in progress(chunks.tokens, checkpoint.name):
        inputs, targets = tokens[:-1], tokens[chunks.start + 1 :]
        logits = logits_of(call, str(checkpoint), model, mx.array(inputs[None]))[0, chunks.start :]
        reference = head(cache.hidden(Passage.of(inputs, chunks.start)))
        comparison = compare(lazy(logits[:, :classes]), lazy(reference[:, :classes]), targets)
        if machine.uses_gpu() and not comparisons:
            preflight.check_or_exit("kld", comparison.kl)
        mx.eval(comparison)
        comparisons.append({name: np.array(x, np.float64) for name, x in vars(comparison).items()})
    return {name: np.stack([each[name] for each in comparisons]) for name in comparisons[0]}
