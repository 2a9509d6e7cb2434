"""`lora`: mlx-lm's own command, with our loss passed to its `train` and `evaluate`."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from ..._arguments.call import Call
from ..._lm.package import import_mlx_lm
from ...lm import iterate_batches, make_loss
from .. import machine
from ..check import preflight
from ..common import one_line_errors, replaced, say
from .options import LossOptions, add_flags
from .teacher import CachedModel, Teacher
from .token_mean import scale_gradient, with_token_weights

Loss = Callable[..., tuple[mx.array, mx.array]]


def main(arguments: list[str]) -> int:
    call = Call("lora")
    with one_line_errors(call):
        lora = import_mlx_lm(call, "lora")
        parser, stock_run = lora.build_parser(), lora.run
        parser.prog = "python -m mlx_losses lora"
        add_flags(parser)
        parsed = parser.parse_args(arguments)
        flags = dict(vars(parsed))  # Before mlx-lm adds its config file and its defaults.

        def run(args: SimpleNamespace) -> None:
            options = LossOptions.read(call, args, flags, known=lora.CONFIG_DEFAULTS)
            if args.train:
                say(f"Loss: {options}")
            hooks = _Hooks(lora, options, Teacher.prepare(call, args, options))
            with replaced(
                lora, train_model=hooks.train_model, train=hooks.train, evaluate=hooks.evaluate
            ):
                stock_run(args)

        with replaced(
            lora, build_parser=lambda: SimpleNamespace(parse_args=lambda: parsed), run=run
        ):
            lora.main()
    return 0


class _Hooks:
    """Takes the place of three functions of mlx-lm's command."""

    def __init__(self, lora: Any, options: LossOptions, teacher: Teacher | None) -> None:
        self._stock = SimpleNamespace(**vars(lora))
        self._options, self._teacher = options, teacher
        self._classes: int | None = None

    def train_model(self, args: SimpleNamespace, model: Any, *rest: Any) -> None:
        """Sees that student and teacher fit together, before mlx-lm writes any file."""
        if self._teacher:
            self._classes = self._teacher.shared_classes(model)
        self._stock.train_model(args, model, *rest)

    def train(self, model: Any, args: Any, **keywords: Any) -> None:
        options = self._options
        teacher: Any = self._teacher.model if self._teacher else None
        shaping = options.shaping | {"teacher": teacher, "classes": self._classes}
        for_training, for_validation = self._loss(model, **shaping), self._loss(model)

        def batches(loop: bool = False, **settings: Any) -> Iterator[tuple[Any, ...]]:
            """Yields our batches. In training, which loops, each ends with two more entries."""
            each = iterate_batches(loop=loop, **settings)
            if not loop:
                yield from each
                return
            weighted: Iterator[Any] = ((batch, None) for batch in each)
            if options.token_mean:
                accumulated = args.grad_accumulation_steps
                weighted = with_token_weights(each, accumulated, options.train_on_pad)
            for batch, weight in weighted:
                is_cached = isinstance(teacher, CachedModel)
                yield *batch, weight, teacher.states_of(*batch[:2]) if is_cached else None

        def loss(model: Any, *batch: Any) -> tuple[mx.array, mx.array]:
            # mlx-lm validates with the loss that it trains with, but in evaluation mode.
            if not model.training:
                return for_validation(model, *batch)
            *own, weight, states = batch
            if states is not None:
                teacher.states = states
            value, count = for_training(model, *own)
            return value if weight is None else scale_gradient(value, weight), count

        self._stock.train(model, args=args, loss=loss, iterate_batches=batches, **keywords)

    def evaluate(self, model: Any, **keywords: Any) -> Any:
        return self._stock.evaluate(model, loss=self._loss(model), **keywords)

    def _loss(self, model: Any, **shaping: Any) -> Loss:
        pad, size = self._options.train_on_pad, self._options.chunk_size
        loss = make_loss(model, train_on_pad=pad, chunk_size=size, **shaping)
        if machine.uses_gpu():
            # In evaluation mode, which mlx-lm sets again as it needs, dropout draws no numbers.
            model.eval()
            value, _ = loss(model, mx.zeros((1, 3), mx.int32), mx.array([[0, 3]]))
            preflight.check_or_exit("lora", value)
        return loss
