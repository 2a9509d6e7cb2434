"""What a language model is trained on: cross-entropy, perhaps mixed with a teacher's guidance."""

from dataclasses import dataclass

import mlx.core as mx

from .. import _options
from .._arguments import Call
from .._cross_entropy import cross_entropy_rows
from .._divergences import Side, divergence_rows
from .._linear.driver import Rows
from .._linear.lazy import Source
from .._linear.rows import by_rows
from .._reduction import reduce


@dataclass(frozen=True)
class Objective:
    label_smoothing: float
    z_loss: float
    distill_weight: float
    temperature: float

    @staticmethod
    def read(
        call: Call,
        label_smoothing: float,
        z_loss: float,
        has_teacher: bool,
        distill_weight: float | None,
        temperature: float | None,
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
        )

    def mean(self, call: Call, logits: list[Source], labels: mx.array) -> mx.array:
        """The student's logits come first, and then the teacher's, if there is one."""
        classes = [source.shape[-1] for source in logits]
        if classes[0] != classes[-1]:
            raise call.error(
                f"The model has {classes[0]} classes and the teacher {classes[-1]}. Student and "
                "teacher need the same vocabulary size."
            )
        sides = [Side(source).fused() for source in logits]
        (losses,) = by_rows(call, self._rows(call, sides), [side.values for side in sides], labels)
        return reduce(call, losses, None, "mean", labels)

    def _rows(self, call: Call, sides: list[Side]) -> Rows:
        hard = cross_entropy_rows(call, sides[0].scaling, self.label_smoothing, self.z_loss)
        if len(sides) == 1:
            return lambda logits, labels: [hard(logits, labels)]
        soft = divergence_rows(call, sides, self.temperature)
        weight, factor = self.distill_weight, self.distill_weight * self.temperature**2

        def mixed(logits: mx.array, guide: mx.array, labels: mx.array) -> list[mx.array]:
            guided = factor * soft(logits, guide, labels)
            return [guided if weight == 1 else guided + (1 - weight) * hard(logits, labels)]

        return mixed
