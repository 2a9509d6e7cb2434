"""What a language model is trained on: cross-entropy, perhaps mixed with a teacher's guidance."""

import importlib
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import _options
from .._arguments import Call
from .._cross_entropy import cross_entropy_rows
from .._linear.driver import Rows, by_chunks
from .._linear.losses import divergence_rows
from .._options import Scaling
from .._reduction import reduce
from .split import Split


def import_mlx_lm(call: Call, module: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"[{call.function}] This needs mlx-lm ({error}). Install mlx-losses with its `lm` "
            "extra, or run: pip install mlx-lm"
        ) from error


def counts_first_pad(call: Call, train_on_pad: object) -> bool:
    if isinstance(train_on_pad, bool):
        return train_on_pad
    if train_on_pad is not None:
        raise call.error(f"train_on_pad must be True, False or None, not {train_on_pad!r}.")
    # Two tokens and two of padding: there is one real target.
    batch, lengths = mx.zeros((1, 4), mx.int32), mx.array([[0, 2]])
    default_loss = import_mlx_lm(call, "tuner.trainer").default_loss
    _, count = default_loss(lambda tokens: mx.zeros((*tokens.shape, 2)), batch, lengths)
    return bool(count > 1)


@dataclass(frozen=True)
class Objective:
    label_smoothing: float
    z_loss: float
    distill_weight: float
    temperature: float
    chunk_size: int | None

    @staticmethod
    def read(
        call: Call,
        label_smoothing: float,
        z_loss: float,
        has_teacher: bool,
        distill_weight: float | None,
        temperature: float | None,
        chunk_size: int | None,
    ) -> "Objective":
        for name, value in (("distill_weight", distill_weight), ("temperature", temperature)):
            if value is not None and not has_teacher:
                raise call.error(f"{name}={value} needs a teacher. Pass one, or leave it out.")
        return Objective(
            _options.label_smoothing(call, label_smoothing),
            _options.non_negative(call, "z_loss", z_loss),
            _options.share(
                call, "distill_weight", 0.5 if distill_weight is None else distill_weight
            ),
            _options.positive(call, "temperature", 1.0 if temperature is None else temperature),
            _options.chunk_size(call, chunk_size),
        )

    def mean(
        self,
        call: Call,
        models: list[nn.Module],
        splits: list[Split | None],
        inputs: mx.array,
        labels: mx.array,
    ) -> mx.array:
        """The student comes first, and then the teacher, if there is one."""
        found = [split for split in splits if split]
        if len(found) < len(models):
            student, *teacher = (model(inputs) for model in models)
            rows = self._rows(call, [Scaling()] * len(models))
            losses = rows(student, *map(mx.stop_gradient, teacher), labels)
        else:
            sources = [s.source(call, m, inputs) for s, m in zip(found, models, strict=True)]
            rows = self._rows(call, [source.scaling for source in sources])
            losses = by_chunks(call, rows, sources, [labels], chunk_size=self.chunk_size)
        return reduce(call, losses, None, "mean", labels)

    def _rows(self, call: Call, scalings: list[Scaling]) -> Rows:
        hard = cross_entropy_rows(call, scalings[0], self.label_smoothing, self.z_loss)
        if len(scalings) == 1:
            return hard
        soft = divergence_rows(call, scalings, self.temperature, beta=0)
        weight, factor = self.distill_weight, self.distill_weight * self.temperature**2

        def mixed(logits: mx.array, guide: mx.array, labels: mx.array) -> mx.array:
            guided = mx.where(labels < 0, 0, factor * soft(logits, guide))
            return guided if weight == 1 else guided + (1 - weight) * hard(logits, labels)

        return mixed
