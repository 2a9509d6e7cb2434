"""The options that several losses share. Each reader returns the value, checked."""

from dataclasses import dataclass

import mlx.core as mx

from . import _core
from ._arguments import Call

# The quotients of a scale, a cap and a temperature stay within float32.
_SMALLEST, _LARGEST = 1e-15, 1e15
_LARGEST_FLOAT32 = 3.4e38

_TO_TRAIN = {
    "logit_scale": "Multiply the logits by it instead (for a head, the hidden states and the bias)",
    "temperature": "Divide the logits by it instead (for a head, the hidden states and the bias)",
}


def positive(call: Call, name: str, given: object) -> float:
    value = call.number(name, given, _TO_TRAIN.get(name, ""))
    if not _SMALLEST <= value <= _LARGEST:
        raise call.error(f"{name} must be positive, from {_SMALLEST} to {_LARGEST}, not {given}.")
    return value


def non_negative(call: Call, name: str, given: object) -> float:
    value = call.number(name, given)
    if not 0 <= value <= _LARGEST_FLOAT32:
        raise call.error(f"{name} must be finite in float32 and at least 0, not {given}.")
    return value


@dataclass(frozen=True)
class Scaling:
    """Logits become `cap * tanh(logits * scale / cap)`, or only scaled if the cap is 0."""

    scale: float = 1.0
    cap: float = 0.0

    @staticmethod
    def read(call: Call, logit_scale: object, softcap: object) -> "Scaling":
        scale = positive(call, "logit_scale", logit_scale)
        try:
            return Scaling(scale, 0.0 if softcap is None else positive(call, "softcap", softcap))
        except ValueError as error:
            raise ValueError(f"{error} For no cap, pass None.") from None

    def side(self, temperature: float = 1.0) -> _core.Side:
        return _core.Side(scale=self.scale / temperature, cap=self.cap / temperature)


def label_smoothing(call: Call, given: object) -> float:
    value = call.number("label_smoothing", given)
    if not 0 <= value < 1:
        raise call.error(f"label_smoothing must be in [0, 1), not {given}.")
    return value


def share(call: Call, name: str, given: object) -> float:
    value = call.number(name, given)
    if not 0 <= value <= 1:
        raise call.error(f"{name} must be from 0 to 1, not {given}.")
    return value


def chunk_size(call: Call, given: object) -> int | None:
    if given is None:
        return None
    if (value := call.integer("chunk_size", given)) < 1:
        raise call.error(f"chunk_size must be at least 1 token, or None, not {given}.")
    return value


def class_weights(call: Call, given: object, classes: int) -> list[mx.array]:
    """As the operands that they add: one or none."""
    if given is None:
        return []
    weights = call.floats("class_weights", given)
    if weights.shape != (classes,):
        raise call.error(
            f"class_weights must have one value per class, in shape {(classes,)}, not "
            f"{weights.shape}. For a factor per row, use weights."
        )
    return [weights]
