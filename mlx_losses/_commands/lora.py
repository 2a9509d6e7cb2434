"""`lora`: mlx-lm's own command, with our loss passed to its `train` and `evaluate`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx

from .._arguments.call import Call
from .._arguments.hints import Hints
from .._lm.batches import counts_first_pad
from .._lm.objective import Objective
from .._lm.package import import_mlx_lm
from ..lm import iterate_batches, make_loss
from . import machine
from .check import preflight


@contextmanager
def _replaced(module: ModuleType, **functions: Any) -> Iterator[None]:
    """Replaces some of a module's functions for the length of a block."""
    originals = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(originals)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds our flags. Each is None unless given, which lets mlx-lm take it from a config file."""
    add = parser.add_argument_group("the loss").add_argument
    add("--label-smoothing", type=float, metavar="SHARE", help="Default: 0.")
    add("--z-loss", type=float, metavar="FACTOR", help="Default: 0.")
    add(
        "--train-on-pad",
        action=argparse.BooleanOptionalAction,
        help="Count each row's first padding token. Default: as mlx-lm does.",
    )
    add("--teacher", metavar="MODEL", help="A folder or Hugging Face repo to distill from.")
    add("--distill-weight", type=float, metavar="SHARE", help="The teacher's share. Default: 0.5.")
    add("--temperature", type=float, help="Of the distillation. Default: 1.")
    add("--chunk-size", type=int, metavar="TOKENS", help="Whose logits are held at a time.")


def _run(lora: Any, stock_run: Any, args: SimpleNamespace) -> None:
    shared = {"train_on_pad": args.train_on_pad, "chunk_size": args.chunk_size}
    shaping = {"label_smoothing": args.label_smoothing or 0.0, "z_loss": args.z_loss or 0.0}
    shaping |= {"distill_weight": args.distill_weight, "temperature": args.temperature}
    try:  # Before any model is loaded.
        call = Call("lora")
        Objective.read(call, has_teacher=bool(args.teacher), **shaping)
        Hints.read(call, args.chunk_size)
        counts_first_pad(call, args.train_on_pad)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    teacher = None
    if args.teacher and args.train:
        trust = {"trust_remote_code": args.trust_remote_code}
        teacher, _ = lora.load(args.teacher, tokenizer_config=trust, **trust)
    stock_train, stock_evaluate = lora.train, lora.evaluate

    def loss_for(model: Any, **options: Any) -> Any:
        # One call shows whether the models fit together. In evaluation mode, which mlx-lm sets
        # again as it needs, dropout draws no random numbers.
        model.eval()
        try:
            loss = make_loss(model, **shared, **options)
            value, _ = loss(model, mx.zeros((1, 3), mx.int32), mx.array([[0, 3]]))
        except ValueError as error:
            raise SystemExit(str(error)) from None
        if machine.uses_gpu():
            preflight.check_or_exit(value)
        return loss

    def train(model: Any, **keywords: Any) -> None:
        # mlx-lm validates with the loss that it trains with, but in evaluation mode.
        losses = {True: loss_for(model, teacher=teacher, **shaping), False: loss_for(model)}
        stock_train(
            model,
            loss=lambda m, *batch: losses[m.training](m, *batch),
            iterate_batches=iterate_batches,
            **keywords,
        )

    def evaluate(model: Any, **keywords: Any) -> Any:
        return stock_evaluate(model, loss=loss_for(model), **keywords)

    with _replaced(lora, train=train, evaluate=evaluate):
        stock_run(args)


def main(arguments: list[str]) -> int:
    try:
        lora = import_mlx_lm(Call("lora"), "lora")
    except ImportError as error:
        raise SystemExit(str(error)) from None
    parser = lora.build_parser()
    parser.prog = "python -m mlx_losses lora"
    _add_flags(parser)
    parsed = SimpleNamespace(parse_args=partial(parser.parse_args, arguments))
    with _replaced(lora, build_parser=lambda: parsed, run=partial(_run, lora, lora.run)):
        lora.main()
    return 0
