"""Splits a model into hidden states and a head, by experiment and for any architecture.

A head is a module that gives the logits, but for a scale and a cap. To prove it, we put values of
our own in place of its result and watch what the model makes of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._arguments import Call
from .._linear import draws
from .._linear.head import Head, Source, read_source
from . import tap

_TOKENS = [[1, 2, 3, 0, 2], [3, 1, 0, 2, 1]]
# A head, and the adapters and wrappers that may be around it.
_MOST_CANDIDATES = 4


class NoHead(Exception):
    """Its message says why a model cannot be split."""


@dataclass(frozen=True)
class Split:
    path: str
    method: str
    scale: float
    cap: float | None

    def source(self, call: Call, model: nn.Module, tokens: mx.array) -> Source:
        """The model's own logits are never evaluated."""
        # By its path, so that the head may since have been quantized or given an adapter.
        head, uses = dict(model.named_modules()).get(self.path), []
        if head is not None:
            with tap.recording([head]) as every_use:
                model(tokens)
            uses = [use for use in every_use if use.method == self.method]
        if not uses:
            raise call.error(
                f"This model does not use a head at {self.path!r}. Make a new function for it."
            )
        return read_source(
            call, uses[-1].arguments[0], Head(head, logit_scale=self.scale, softcap=self.cap)
        )

    def finish(self, logits: mx.array) -> mx.array:
        scaled = logits.astype(mx.float32) * self.scale
        return scaled if self.cap is None else self.cap * mx.tanh(scaled / self.cap)


def count_classes(model: nn.Module) -> int:
    with draws.again(draws.position()):
        return int(model(mx.array(_TOKENS)).shape[-1])


def find_split(call: Call, model: nn.Module) -> Split:
    """Evaluates the model on a few tokens, and leaves it and the random sequence as they were."""
    try:
        mx.eval(model.parameters(), draws.position())
    except ValueError as error:
        raise call.error("Call this outside mx.compile and mx.vmap: it evaluates.") from error
    with draws.again(draws.position()), tap.mode(model, training=False):
        tokens = mx.array(_TOKENS)
        with tap.recording(model.modules()) as uses:
            logits = model(tokens)
        if not isinstance(logits, mx.array):
            raise TypeError(
                f"[{call.function}] The model must return its logits as an mx.array, not a "
                f"{type(logits).__name__}. Wrap it in a module that returns the logits alone."
            )
        reason = "no module maps hidden states to the logits"
        # The innermost comes first, as the likeliest to be a plain matrix.
        for use in [use for use in uses if _could_be_head(use, logits)][-_MOST_CANDIDATES:]:
            path = next(path for path, module in model.named_modules() if module is use.module)
            try:
                split = _fit_tail(model, use, path, tokens)
                _check_logits(call, split, model, tokens, logits)
                return split
            except (NoHead, ValueError) as error:
                reason = f"with {path!r} as the head, {error}"
        raise NoHead(reason)


def _could_be_head(use: tap.Use, logits: mx.array) -> bool:
    return (
        len(use.arguments) == 1
        and all(isinstance(x, mx.array) for x in (use.result, *use.arguments))
        and use.result.shape == logits.shape
        and use.arguments[0].shape[:-1] == logits.shape[:-1]
    )


def _fit_tail(model: nn.Module, head: tap.Use, path: str, tokens: mx.array) -> Split:
    """What follows the head must be a scale and a cap, and must depend on nothing else."""
    shape = head.result.shape

    def tail(values: mx.array) -> mx.array:
        def replace(use: tap.Use) -> Any:
            return mx.broadcast_to(values, shape) if use.method == head.method else use.result

        with tap.listening([head.module], replace):
            result: mx.array = model(tokens).astype(mx.float32)
        return result

    # Even a parameter that changes nothing yet, such as a bias of zeros, would need its gradient.
    with tap.parameters_of_nan(model):
        small, large, larger = (tail(mx.array(2.0**n)) for n in (-20, 40, 41))
        if any(mx.isnan(result).any() for result in (small, large)):
            raise NoHead("the logits also depend on other parameters or states")
        scale, bound, next_bound = (float(x[0, 0, 0]) for x in (small * 2**20, large, larger))
        if not 0 < scale < math.inf:
            raise NoHead("what follows it is more than a positive scale and a softcap")
        split = Split(path, head.method, scale, bound if bound == next_bound else None)

        key = mx.random.key(0)
        values = mx.sinh(3 * mx.random.normal(shape, key=key)) / scale  # From tiny to saturating.

        def slopes(function: Callable[[mx.array], mx.array]) -> mx.array:
            return mx.vjp(function, [values], [mx.ones(shape)])[1][0]

        for training in (False, True):
            with tap.mode(model, training):
                if not mx.allclose(tail(values), split.finish(values), rtol=1e-5, atol=1e-5):
                    raise NoHead("what follows it is more than a positive scale and a softcap")
                if not mx.allclose(
                    slopes(tail), slopes(split.finish), rtol=1e-4, atol=1e-4 * scale
                ):
                    raise NoHead("what follows it changes the gradient")
    return split


def _check_logits(
    call: Call, split: Split, model: nn.Module, tokens: mx.array, logits: mx.array
) -> None:
    """One token at a time, as a head that mixes tokens cannot be chunked."""
    source = split.source(call, model, tokens)
    function, arrays = source.projection.function, source.projection.arrays
    rows = source.hidden.reshape(tokens.size, 1, -1)
    ours = split.finish(mx.concatenate([function(arrays, row) for row in rows]))
    theirs = logits.astype(mx.float32).reshape(ours.shape)
    error = float(mx.abs(ours - theirs).max() / mx.maximum(mx.abs(theirs).max(), 1e-30))
    # Loose enough for a GPU's reduced-precision matmul, or for half precision.
    if not error <= (2e-3 if source.projection.dtype.size >= 4 else 3e-2):
        raise NoHead(f"the logits differ from the model's by {error:.2g} of the largest")
