"""A model's output layer, in the forms that users have it."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from .._arguments import Call, is_float
from .._options import Scaling
from . import draws
from .matrix import Layout, Matrix
from .projection import Arrays, Projection

_DENSE = (nn.Linear, nn.Embedding)
_QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding)


class Head:
    """A projection with what follows it: `softcap * tanh((logits + bias) * logit_scale / softcap)`.

    Args:
        projection: A `(classes, D)` array, or a module that maps rows to logits, through
            `as_linear` if it has one. A module's parameters are read when a loss is called.
        bias: One value per class, beside any that the module has.
        logit_scale: A positive factor for the logits.
        softcap: The bound of the logits, if they have one.
    """

    def __init__(
        self,
        projection: mx.array | nn.Module,
        *,
        bias: mx.array | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        call = Call("Head", mx.Device(mx.cpu))  # Which takes every type.
        self._projection = _check_projection(call, "projection", projection)
        self._bias = None if bias is None else call.array("bias", bias)
        self._scaling = Scaling.read(call, logit_scale, softcap)


AnyHead: TypeAlias = Head | mx.array | nn.Module


@dataclass(frozen=True)
class Source:
    """Logits that have not been computed."""

    hidden: mx.array
    projection: Projection
    scaling: Scaling


def read_source(call: Call, hidden: object, head: object, prefix: str = "") -> Source:
    """`prefix` is that of the two arguments' names."""
    name, states = f"{prefix}head", call.floats(f"{prefix}hidden", hidden)
    if not isinstance(head, Head):
        head = Head(_check_projection(call, name, head))
    if states.ndim == 0:
        raise call.error(f"{prefix}hidden must have shape (..., D), not ().")
    given, tokens = head._projection, math.prod(states.shape[:-1])

    def misfit(reason: str) -> ValueError:
        return call.error(
            f"{prefix}hidden of shape {states.shape} does not fit {name}, "
            f"{_describe(given)}: {reason}"
        )

    is_matrix = isinstance(given, mx.array) or type(given) in _DENSE + _QUANTIZED
    arrays, function = _as_matrix(call, name, given) if is_matrix else _as_function(given)
    if not any(array.ndim >= 2 for array in arrays):
        raise misfit("it holds no matrix, so it is no projection.")
    try:
        logits = _probe(function, arrays, states)
    except (ValueError, TypeError, IndexError) as error:
        is_turned = is_matrix and arrays[0].shape[0] == states.shape[-1]
        hint = " A matrix must have shape (classes, D); transpose this one." if is_turned else ""
        raise misfit(f"{error}{hint}") from error
    if head._bias is not None:
        if head._bias.shape != logits.shape[1:]:
            raise misfit(f"its bias needs shape {logits.shape[1:]}, not {head._bias.shape}.")
        arrays, function = _with_bias(arrays, function, call.floats("bias", head._bias))
        logits = _probe(function, arrays, states)

    facts = arrays, logits.shape[1], logits.dtype, tokens
    if isinstance(function, Layout):
        projection: Projection = Matrix(function, *facts, width=states.shape[-1])
    else:
        projection = Projection(function, *facts, likely_wanted=_trainable(given))
    return Source(states, projection, head._scaling)


def _check_projection(call: Call, name: str, given: object) -> Any:
    if not isinstance(given, mx.array | nn.Module):
        raise TypeError(
            f"[{call.function}] {name} must be an mx.array or an MLX module, not "
            f"{type(given).__name__}."
        )
    if isinstance(given, mx.array) and (given.ndim != 2 or not is_float(given)):
        raise call.error(
            f"{name} must be floats of shape (classes, D), not {given.dtype} of shape "
            f"{given.shape}. For a quantized matrix, pass its module."
        )
    return given


def _describe(given: Any) -> str:
    if isinstance(given, mx.array):
        return f"an array of shape {given.shape}"
    shapes = ", ".join(f"{path} of shape {array.shape}" for path, array in _parameters(given))
    return f"a {type(given).__name__} with {shapes or 'no parameters'}"


def _parameters(module: nn.Module) -> list[tuple[str, mx.array]]:
    return list(tree_flatten(module.parameters(), destination={}).items())  # type: ignore[union-attr]


def _trainable(module: nn.Module) -> list[int]:
    paths = dict(tree_flatten(module.trainable_parameters()))
    return [i for i, (path, _) in enumerate(_parameters(module)) if path in paths]


def _as_matrix(call: Call, name: str, given: Any) -> tuple[Arrays, Any]:
    if isinstance(given, mx.array):
        return [call.array(name, given)], Layout(has_bias=False)
    arrays = [given.get(key) for key in ("weight", "scales", "biases", "bias")]
    quantization = None
    if type(given) in _QUANTIZED:
        quantization = {key: getattr(given, key) for key in ("group_size", "bits", "mode")}
    return [a for a in arrays if a is not None], Layout(arrays[-1] is not None, quantization)


def _as_function(module: nn.Module) -> tuple[Arrays, Any]:
    paths = [path for path, _ in _parameters(module)]

    def project(arrays: Arrays, hidden: mx.array) -> Any:
        own = module.parameters()
        try:
            module.update(tree_unflatten(list(zip(paths, arrays, strict=True))))
            return getattr(module, "as_linear", module)(hidden)
        finally:
            module.update(own)

    return [array for _, array in _parameters(module)], project


def _with_bias(arrays: Arrays, function: Any, bias: mx.array) -> tuple[Arrays, Any]:
    if not isinstance(function, Layout):
        return [*arrays, bias], lambda given, hidden: function(given[:-1], hidden) + given[-1]
    matrix, own = function.split(arrays)
    return [*matrix, bias if own is None else own + bias], Layout(True, function.quantization)


def _probe(function: Any, arrays: Arrays, hidden: mx.array) -> mx.array:
    """The logits of two rows, for their shape and type. They are never evaluated."""
    rows = mx.zeros((2, hidden.shape[-1]), hidden.dtype)
    with nullcontext() if isinstance(function, Layout) else draws.again(draws.position()):
        logits = function(arrays, rows)
    if not isinstance(logits, mx.array) or not is_float(logits):
        raise ValueError("it gives no array of floats.")
    if logits.ndim != 2 or logits.shape[0] != 2 or logits.shape[1] == 0:
        raise ValueError(f"it maps shape {rows.shape} to {logits.shape}, not to (2, classes).")
    return logits
