"""KL divergence."""

import math
from collections.abc import Sequence
from typing import Literal

import mlx.core as mx

from . import _core, _settings
from ._arguments import Call, StreamOrDevice
from ._reduction import reduce

_DEFAULT_EPS = 1e-10


def kl_div(
    inputs: mx.array | float,
    targets: mx.array | float,
    axis: int | Sequence[int] | None = -1,
    reduction: Literal["none", "mean", "sum", "elementwise"] = "none",
    *,
    space: Literal["log_probs", "probs", "logits"] = "log_probs",
    eps: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """KL(targets || inputs), in place of `mlx.nn.losses.kl_div_loss`.

    Both arguments get gradients, from the kernel that computes the loss. They broadcast.

    Args:
        inputs: The distribution that approximates, such as a student's.
        targets: The distribution to match, such as a teacher's.
        axis: The axis or axes of one distribution; `None` for the whole array.
        reduction: `"none"` for one value per distribution, their `"sum"` or `"mean"`, or
            `"elementwise"` for the terms before any sum.
        space: What both arguments hold. `"log_probs"` and `"probs"` are taken as they are;
            `"logits"` go through a softmax.
        eps: With `"probs"`, logarithms are `log(x + eps)`. The default is 1e-10.
        stream: The stream or device to run on.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = Call("kl_div", stream)
    s = call.stream
    call.choice("space", space, ("log_probs", "probs", "logits"))
    call.choice("reduction", reduction, ("none", "mean", "sum", "elementwise"))
    eps = _read_eps(call, eps, space)
    pair = _broadcast(call, inputs, targets)
    shape = pair[0].shape
    axes = _read_axes(call, axis, shape)
    if space == "logits" and any(shape[a] == 0 for a in axes):
        raise call.error(f"Logits of shape {shape} have no classes along axis {axis}.")

    elementwise = reduction == "elementwise"
    # Kernels want each distribution in the last axes. Without a softmax, terms have none.
    order = [a for a in range(len(shape)) if a not in axes] + axes
    reorders = order != sorted(order) and (space == "logits" or not elementwise)
    if reorders:
        pair = [x.transpose(order, stream=s) for x in pair]
    plain = _settings.use_reference()
    name = f"kl_{space}_elementwise" if elementwise else f"kl_{space}"
    losses = _core.apply(name, pair[0], pair[1], s, plain, row_axes=len(axes), eps=eps)
    if not elementwise:
        return reduce(losses, reduction, s)
    if reorders:
        return losses.transpose([order.index(a) for a in range(len(shape))], stream=s)
    return losses


def _read_eps(call: Call, eps: float | None, space: str) -> float:
    if eps is None:
        return _DEFAULT_EPS
    if space != "probs":
        raise call.error(f"eps applies only to space='probs'. Leave it out with space={space!r}.")
    value = call.number("eps", eps)
    if not 0 <= value < math.inf:
        raise call.error(f"eps must be finite and at least 0, not {eps}.")
    return value


def _read_axes(call: Call, axis: object, shape: tuple[int, ...]) -> list[int]:
    if axis is None:
        return list(range(len(shape)))
    axes = sorted(call.axis(a, shape) for a in (axis if isinstance(axis, Sequence) else [axis]))
    if len(set(axes)) < len(axes):
        raise call.error(f"axis {axis} names an axis of shape {shape} twice. Name each once.")
    return axes


def _broadcast(call: Call, inputs: object, targets: object) -> list[mx.array]:
    is_double = any(isinstance(x, mx.array) and x.dtype == mx.float64 for x in (inputs, targets))
    pair = [
        mx.array(x, mx.float64 if is_double else mx.float32)
        if isinstance(x, int | float)
        else call.floats(name, x)
        for name, x in (("inputs", inputs), ("targets", targets))
    ]
    shapes = pair[0].shape, pair[1].shape
    try:
        shape = mx.broadcast_shapes(*shapes)
    except ValueError:
        differ = shapes[0][:-1] == shapes[1][:-1]
        hint = " Student and teacher need the same vocabulary size." if differ else ""
        raise call.error(
            f"inputs of shape {shapes[0]} and targets of shape {shapes[1]} must be equal in shape "
            f"or broadcast.{hint}"
        ) from None
    # A repeated operand's gradient is a sum, which half precision would round at every term.
    pair = [
        x if x.shape == shape or x.itemsize > 2 else x.astype(mx.float32, stream=call.stream)
        for x in pair
    ]
    return list(mx.broadcast_arrays(*pair, stream=call.stream))
