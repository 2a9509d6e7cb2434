"""The options that several losses share. Each reader returns the value, checked."""

import mlx.core as mx

from ._arguments import Call

# The quotients of a scale, a cap and a temperature stay within float32.
_SMALLEST, _LARGEST = 1e-15, 1e15
_LARGEST_FLOAT32 = 3.4e38


def positive(call: Call, name: str, given: object) -> float:
    value = call.number(name, given)
    if not _SMALLEST <= value <= _LARGEST:
        raise call.error(f"{name} must be positive, from {_SMALLEST} to {_LARGEST}, not {given}.")
    return value


def non_negative(call: Call, name: str, given: object) -> float:
    value = call.number(name, given)
    if not 0 <= value <= _LARGEST_FLOAT32:
        raise call.error(f"{name} must be finite in float32 and at least 0, not {given}.")
    return value


def softcap(call: Call, given: object) -> float:
    """0 for none, as the kernels take it."""
    if given is None:
        return 0.0
    try:
        return positive(call, "softcap", given)
    except ValueError as error:
        raise ValueError(f"{error} For no cap, pass None.") from None


def label_smoothing(call: Call, given: object) -> float:
    value = call.number("label_smoothing", given)
    if not 0 <= value < 1:
        raise call.error(f"label_smoothing must be in [0, 1), not {given}.")
    return value


def beta(call: Call, given: object) -> float:
    value = call.number("beta", given)
    if not 0 <= value <= 1:
        raise call.error(f"beta must be from 0 to 1, not {given}.")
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
