"""Cross-entropy whose classes are split over the ranks of an `mx.distributed` group.

Each rank works out the loss of its own slice, as if that were all the classes. What is left is a
cross-entropy between the slices, from four numbers per row and rank.
"""

from dataclasses import dataclass

import mlx.core as mx

from . import _core
from ._arguments import Call
from ._columns import split_columns
from ._labels import PAST_EVERY_CLASS
from ._options import Scaling


@dataclass(frozen=True)
class Shards:
    group: mx.distributed.Group
    own_classes: int

    @staticmethod
    def read(call: Call, given: object, own_classes: int) -> "Shards | None":
        group = Shards.read_group(call, given)
        return None if group is None else Shards(group, own_classes)

    @staticmethod
    def read_group(call: Call, group: object) -> mx.distributed.Group | None:
        """None where there is nothing to exchange."""
        if group is not None and not isinstance(group, mx.distributed.Group):
            raise call.error(
                f"vocab_group must be a group from mx.distributed.init(), not {group!r}."
            )
        return group if group is not None and group.size() > 1 else None

    @property
    def classes(self) -> int:
        return self.own_classes * self.group.size()

    def cross_entropy(
        self,
        call: Call,
        scaling: Scaling,
        smoothing: float,
        z_loss: float,
        logits: mx.array,
        labels: mx.array,
        *class_weights: mx.array,
    ) -> mx.array:
        """The labels and class weights are those of all the classes."""
        with mx.stream(call.stream):
            first = self.group.rank() * self.own_classes
            own = mx.where(labels < first, PAST_EVERY_CLASS, labels - first)
            operands = [logits, mx.where(labels < 0, labels, own)]
            operands += [weights[first : first + self.own_classes] for weights in class_weights]
            side, slices = scaling.side(), self.group.size()
            options = _core.Options(inputs=side, label_smoothing=smoothing, slices=slices)
            results = call.apply("cross_entropy_slice", operands, options)
            every = mx.moveaxis(mx.distributed.all_gather(results[None], group=self.group), 0, -2)
            losses, log_sums, peaks, masses = split_columns(call, every)

            # Each slice's logsumexp, less an offset that could cost it its digits.
            peaks, gain = mx.stop_gradient(peaks), side.gain
            top = peaks.max(-1, keepdims=True) if peaks.size else peaks[..., :1]
            scores = (peaks - top) * gain + log_sums
            pair = [scores, mx.stop_gradient(masses)]
            loss = losses.sum(-1) + call.apply("soft_cross_entropy", pair, _core.Options())
            if z_loss and peaks.size:
                logsumexp = top[..., 0] * gain + mx.logsumexp(scores, -1)
                loss += mx.where(labels < 0, 0, z_loss * logsumexp.square())
            return loss * mx.where(labels < self.classes, 1, mx.nan)
