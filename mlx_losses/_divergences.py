"""KL and Jensen-Shannon divergence."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import mlx.core as mx

from . import _core, _options, _pair
from ._arguments import Call, StreamOrDevice
from ._reduction import REDUCTIONS, reduce

Axis: TypeAlias = int | Sequence[int] | None
Reduction: TypeAlias = Literal["none", "mean", "sum", "elementwise"]
Space: TypeAlias = Literal["log_probs", "probs", "logits"]

_SPACES = ("log_probs", "probs", "logits")
_DEFAULT_EPS = 1e-10


def kl_div(
    inputs: mx.array | float,
    targets: mx.array | float,
    axis: Axis = -1,
    reduction: Reduction = "none",
    *,
    space: Space = "log_probs",
    target_space: Space | None = None,
    weights: mx.array | None = None,
    temperature: float = 1.0,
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
        space: What `inputs` holds. `"log_probs"` and `"probs"` are taken as they are; `"logits"`
            go through a softmax.
        target_space: What `targets` holds, if it is not the same.
        weights: A factor for each distribution, in the shape of the `"none"` result.
        temperature: Logits are divided by it. The loss is not multiplied by its square.
        eps: With `"probs"`, logarithms are `log(x + eps)`. The default is 1e-10.
        stream: The stream or device to run on.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = Call("kl_div", stream)
    call.choice("space", space, _SPACES)
    if target_space is not None:
        call.choice("target_space", target_space, _SPACES)
    spaces = space, target_space or space
    if eps is not None and "probs" not in spaces:
        raise call.error(f"eps applies only to space='probs'. Leave it out with space={space!r}.")
    eps = _DEFAULT_EPS if eps is None else _options.non_negative(call, "eps", eps)
    pair = _pair.broadcast(call, inputs, targets)
    return _diverge(call, "kl", pair, spaces, axis, reduction, weights, temperature, eps=eps)


def js_div(
    inputs: mx.array | float,
    targets: mx.array | float,
    axis: Axis = -1,
    reduction: Reduction = "none",
    *,
    space: Space,
    beta: float = 0.5,
    weights: mx.array | None = None,
    temperature: float = 1.0,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The Jensen-Shannon divergence `beta * KL(T || M) + (1 - beta) * KL(I || M)`.

    T is the targets, I the inputs, and `M = beta * T + (1 - beta) * I`. The other arguments are
    those of `kl_div`.

    Args:
        space: What both arguments hold: `"logits"`, `"log_probs"` or `"probs"`.
        beta: The targets' share, from 0 to 1. As in TRL and Liger, 0 gives KL(T || I) and 1 gives
            KL(I || T).
    """
    call = Call("js_div", stream)
    call.choice("space", space, _SPACES)
    beta = _options.share(call, "beta", beta)
    pair = _pair.broadcast(call, inputs, targets)
    family = "js" if 0 < beta < 1 else "kl"
    if beta == 1:
        pair.reverse()
    spaces = space, space
    return _diverge(call, family, pair, spaces, axis, reduction, weights, temperature, beta=beta)


def _diverge(
    call: Call,
    family: str,
    pair: list[mx.array],
    spaces: tuple[str, str],
    axis: Axis,
    reduction: str,
    weights: mx.array | None,
    temperature: float,
    eps: float = 0.0,
    beta: float = 0.5,
) -> mx.array:
    s, shape, softmaxes = call.stream, pair[0].shape, spaces.count("logits")
    call.choice("reduction", reduction, (*REDUCTIONS, "elementwise"))
    elementwise = reduction == "elementwise"
    if elementwise and weights is not None:
        raise call.error("reduction='elementwise' takes no weights. Multiply the terms instead.")
    scale = 1 / _options.positive(call, "temperature", temperature)
    if scale != 1 and not softmaxes:
        raise call.error(
            f"temperature applies only to logits. Leave it out with space={spaces[0]!r}, or pass "
            "space='logits'."
        )
    axes = _pair.read_axes(call, axis, shape)
    if softmaxes and any(shape[a] == 0 for a in axes):
        raise call.error(f"Logits of shape {shape} have no classes along axis {axis}.")

    # Kernels want each distribution in the last axes. Without a softmax, terms have none.
    order = [a for a in range(len(shape)) if a not in axes] + axes
    reorders = order != sorted(order) and (softmaxes or not elementwise)
    if reorders:
        pair = [x.transpose(order, stream=s) for x in pair]
    name = f"{family}_{('given', 'mixed', 'logits')[softmaxes]}"
    inputs, targets = (_core.Side(_core.Space[space], scale) for space in spaces)
    options = _core.Options(len(axes), inputs, targets, eps=eps, beta=beta)
    if not elementwise:
        return reduce(call, call.apply(name, pair, options), weights, reduction)
    terms = call.apply(f"{name}_elementwise", pair, options)
    if reorders:
        return terms.transpose([order.index(a) for a in range(len(shape))], stream=s)
    return terms
