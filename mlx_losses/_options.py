"""The options that several losses share. Each reader returns the value, checked."""

from dataclasses import astuple, dataclass

import mlx.core as mx

from . import _core
from ._arguments import Call, type_name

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
    caps_infinity: bool = False  # As a model's own cap does. Otherwise -inf still masks its class.

    @staticmethod
    def read(call: Call, logit_scale: object, softcap: object) -> "Scaling":
        scale = positive(call, "logit_scale", logit_scale)
        try:
            return Scaling(scale, 0.0 if softcap is None else positive(call, "softcap", softcap))
        except ValueError as error:
            raise ValueError(f"{error} For no cap, pass None.") from None

    def then(self, later: "Scaling") -> "Scaling | None":
        """Both as one, if a kernel can take that."""
        scale, cap = self.scale * later.scale, self.cap * later.scale or later.cap
        fits = all(_SMALLEST <= value <= _LARGEST for value in (scale, cap or 1))
        if (self.cap and later.cap) or not fits:
            return None
        return Scaling(scale, cap, self.caps_infinity or later.caps_infinity)

    def side(self, temperature: float = 1.0, space: str = "logits") -> _core.Side:
        scale, cap = self.scale / temperature, self.cap / temperature
        return _core.Side(_core.Space[space], scale, cap, self.caps_infinity)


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


@dataclass(frozen=True)
class Hints:
    """What a caller says about a loss in chunks."""

    chunk_size: int | None = None
    max_counted: int | None = None

    @staticmethod
    def read(call: Call, chunk_size: object, max_counted: object = None) -> "Hints":
        def tokens(name: str, given: object, least: int) -> int | None:
            if given is None:
                return None
            if (value := call.integer(name, given)) < least:
                raise call.error(f"{name} must be at least {least}, or None, not {given}.")
            return value

        return Hints(tokens("chunk_size", chunk_size, 1), tokens("max_counted", max_counted, 0))

    @staticmethod
    def smallest(each: "list[Hints]") -> "Hints":
        columns = zip(*map(astuple, each), strict=True)
        return Hints(*(min((n for n in given if n is not None), default=None) for given in columns))


def mask(call: Call, given: object, shape: tuple[int, ...]) -> mx.array | None:
    if given is None:
        return None
    counted = call.array("mask", given)
    if counted.dtype != mx.bool_ or counted.shape != shape:
        raise call.error(
            f"mask must be booleans of shape {shape}, not {type_name(counted)} of shape "
            f"{counted.shape}. For zeros and ones, pass mask != 0."
        )
    return counted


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
