"""What a language model is trained on: cross-entropy, perhaps mixed with KL from a teacher."""

from dataclasses import dataclass

import mlx.core as mx

from .._arguments import options
from .._arguments.call import Call
from .._chunked.driver import RowLoss
from .._chunked.rows import map_rows
from .._lazy.logits import LogitsGraph
from .._losses.cross_entropy import cross_entropy_rows
from .._losses.divergences import Distribution, divergence_rows
from .._losses.reduction import reduce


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
            options.label_smoothing(call, label_smoothing),
            options.non_negative(call, "z_loss", z_loss),
            options.share(
                call, "distill_weight", 0.5 if distill_weight is None else distill_weight
            ),
            options.positive(call, "temperature", 1.0 if temperature is None else temperature),
        )

    def mean(self, call: Call, logits: list[LogitsGraph], labels: mx.array) -> mx.array:
        """Averages over the counted tokens. `logits` holds the student's, then any teacher's."""
        classes = [graph.shape[-1] for graph in logits]
        if classes[0] != classes[-1]:
            raise call.error(
                f"The model has {classes[0]} classes and the teacher {classes[-1]}. Student and "
                "teacher need the same vocabulary size."
            )
        dists = [Distribution(graph).fused() for graph in logits]
        (losses,) = map_rows(
            call, self._row_loss(call, dists), [dist.values for dist in dists], labels
        )
        return reduce(call, losses, None, "mean", labels)

    def _row_loss(self, call: Call, dists: list[Distribution]) -> RowLoss:
        hard = cross_entropy_rows(call, dists[0].scaling, self.label_smoothing, self.z_loss)
        if len(dists) == 1:
            return lambda logits, labels: [hard(logits, labels)]
        soft = divergence_rows(call, dists, self.temperature)
        weight, factor = self.distill_weight, self.distill_weight * self.temperature**2

        def mixed(logits: mx.array, teacher: mx.array, labels: mx.array) -> list[mx.array]:
            distilled = factor * soft(logits, teacher, labels)
            return [distilled if weight == 1 else distilled + (1 - weight) * hard(logits, labels)]

        return mixed
