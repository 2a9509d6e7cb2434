"""KL and Jensen-Shannon divergence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import mlx.core as mx

from . import _core, _options, _pair
from ._arguments import Call, StreamOrDevice
from ._labels import mask_as_labels
from ._linear.lazy import LazyLogits, Logits, as_array, check_last_axis, fuse_scaling
from ._linear.rows import by_rows
from ._options import Scaling
from ._reduction import REDUCTIONS, reduce

Axis: TypeAlias = int | Sequence[int] | None
Reduction: TypeAlias = Literal["none", "mean", "sum", "elementwise"]
Space: TypeAlias = Literal["log_probs", "probs", "logits"]

_SPACES = ("log_probs", "probs", "logits")
_DEFAULT_EPS = 1e-10


def kl_div(
    inputs: mx.array | LazyLogits | float,
    targets: mx.array | LazyLogits | float,
    axis: Axis = -1,
    reduction: Reduction = "none",
    *,
    space: Space = "log_probs",
    target_space: Space | None = None,
    mask: mx.array | None = None,
    weights: mx.array | None = None,
    temperature: float = 1.0,
    eps: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """KL(targets || inputs), in place of `mlx.nn.losses.kl_div_loss`.

    Both arguments get gradients, from the kernel that computes the loss. They broadcast, and either
    may come from `lazy`.

    Args:
        inputs: The distribution that approximates, such as a student's.
        targets: The distribution to match, such as a teacher's.
        axis: The axis or axes of one distribution; `None` for the whole array.
        reduction: `"none"` for one value per distribution, their `"sum"` or `"mean"`, or
            `"elementwise"` for the terms before any sum.
        space: What `inputs` holds. `"log_probs"` and `"probs"` are taken as they are; `"logits"`
            go through a softmax.
        target_space: What `targets` holds, if it is not the same.
        mask: Booleans in the shape of the `"none"` result. A false row has loss 0 and a gradient
            of zeros, whatever it holds, and stays out of the mean.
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
    pair = _pair.read(call, inputs, targets)
    sides = [Side(x, held) for x, held in zip(pair, spaces, strict=True)]
    return diverge(call, sides, axis, reduction, mask, weights, temperature, eps=eps)


def js_div(
    inputs: mx.array | LazyLogits | float,
    targets: mx.array | LazyLogits | float,
    axis: Axis = -1,
    reduction: Reduction = "none",
    *,
    space: Space,
    beta: float = 0.5,
    mask: mx.array | None = None,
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
    sides = [Side(x, space) for x in _pair.read(call, inputs, targets)]
    return diverge(call, sides, axis, reduction, mask, weights, temperature, beta)


@dataclass(frozen=True)
class Side:
    """One argument of a divergence."""

    values: Logits
    space: str = "logits"
    scaling: Scaling = field(default_factory=Scaling)

    def fused(self) -> "Side":
        """With its head's last scale and cap left to the kernel, which has them for logits."""
        if self.space != "logits":
            return self
        values, scaling = fuse_scaling(self.values, self.scaling)
        return Side(values, self.space, scaling)


def diverge(
    call: Call,
    sides: list[Side],
    axis: Axis,
    reduction: str,
    mask: mx.array | None,
    weights: mx.array | None,
    temperature: float,
    beta: float = 0.0,
    eps: float = 0.0,
) -> mx.array:
    """JS of two sides of one shape, or at the ends of `beta`, KL in one direction or the other."""
    s, shape = call.stream, sides[0].values.shape
    has_softmax = any(side.space == "logits" for side in sides)
    call.choice("reduction", reduction, (*REDUCTIONS, "elementwise"))
    elementwise = reduction == "elementwise"
    if elementwise and weights is not None:
        raise call.error("reduction='elementwise' takes no weights. Multiply the terms instead.")
    temperature = _options.positive(call, "temperature", temperature)
    if temperature != 1 and not has_softmax:
        raise call.error(
            f"temperature applies only to logits. Leave it out with space={sides[0].space!r}, or "
            "pass space='logits'."
        )
    axes = _pair.read_axes(call, axis, shape)
    check_last_axis(call, [side.values for side in sides], axes, shape)
    if has_softmax and any(shape[a] == 0 for a in axes):
        raise call.error(f"Logits of shape {shape} have no classes along axis {axis}.")
    others = [a for a in range(len(shape)) if a not in axes]
    counted = _options.mask(call, mask, tuple(shape[a] for a in others))
    labels = None if counted is None else mask_as_labels(call, counted)

    # The terms are as large as the logits, so chunks would save nothing.
    sides = sides if elementwise else [side.fused() for side in sides]
    pair = [as_array(side.values) if elementwise else side.values for side in sides]
    # Kernels want each distribution in the last axes. Without a softmax, terms have none.
    order = others + axes
    reorders = order != sorted(order) and (has_softmax or not elementwise or mask is not None)
    if reorders:
        pair = [as_array(x).transpose(order, stream=s) for x in pair]
    rows = divergence_rows(call, sides, temperature, beta, eps, len(axes), elementwise)
    if not elementwise:
        (losses,) = by_rows(call, lambda *operands: [rows(*operands)], pair, labels)
        return reduce(call, losses, weights, reduction, labels)
    terms = _masked_terms(call, rows, [as_array(x) for x in pair], counted)
    if reorders:
        return terms.transpose([order.index(a) for a in range(len(shape))], stream=s)
    return terms


def divergence_rows(
    call: Call,
    sides: list[Side],
    temperature: float,
    beta: float = 0.0,
    eps: float = 0.0,
    row_axes: int = 1,
    elementwise: bool = False,
) -> Callable[..., mx.array]:
    """Each row's loss, as a function of both sides' values and perhaps labels.

    A negative label leaves its row out.
    """
    order = -1 if beta == 1 else 1
    inputs, targets = (side.scaling.side(temperature, side.space) for side in sides[::order])
    softmaxes = [side.space for side in sides].count("logits")
    name = f"{'js' if 0 < beta < 1 else 'kl'}_{('given', 'mixed', 'logits')[softmaxes]}"
    name += "_elementwise" if elementwise else ""

    def rows(first: mx.array, second: mx.array, *labels: mx.array) -> mx.array:
        masks = [mx.greater_equal(x, 0, stream=call.stream) for x in labels]
        options = _core.Options(row_axes, inputs, targets, eps=eps, beta=beta, has_mask=bool(masks))
        return call.apply(name, [*(first, second)[::order], *masks], options)

    return rows


def _masked_terms(
    call: Call, terms_of: Callable[..., mx.array], pair: list[mx.array], mask: mx.array | None
) -> mx.array:
    """The element-wise kernel knows no rows, so ones take the place of those that do not count."""
    if mask is None:
        return terms_of(*pair)
    with mx.stream(call.stream):
        counted = mx.expand_dims(mx.stop_gradient(mask), list(range(mask.ndim, pair[0].ndim)))
        return mx.where(counted, terms_of(*(mx.where(counted, x, 1) for x in pair)), 0)
