"""Calls a language model, for logits that stay lazy."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._arguments.call import Call
from .._arguments.hints import Hints
from .._lazy.logits import LogitsGraph


def check_model(call: Call, name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[{call.function}] {name} must be an MLX module, not {type(model).__name__}."
        )


class LogitsReader:
    """Reads the logits of the model called `name`. It warns once if they have no head."""

    def __init__(self, name: str, is_frozen: bool = False) -> None:
        self._name, self._is_frozen, self._has_warned = name, is_frozen, False

    def read(
        self, call: Call, model: nn.Module, tokens: mx.array, hints: Hints, cache: Any = None
    ) -> LogitsGraph:
        result = model(tokens) if cache is None else model(tokens, cache=cache)
        logits = getattr(result, "logits", result)
        if not isinstance(logits, mx.array):
            raise TypeError(
                f"[{call.function}] The {self._name} must return its logits as an mx.array, or an "
                f"object with .logits, not a {type(logits).__name__}. Wrap it in a module."
            )
        if logits.shape[:-1] != tokens.shape or logits.shape[-1] == 0:
            raise call.error(
                f"The {self._name} gives logits of shape {logits.shape} for tokens of shape "
                f"{tokens.shape}. It must give a row of classes for each token."
            )
        logits = call.floats("logits", logits)
        graph = LogitsGraph.read(
            call, mx.stop_gradient(logits) if self._is_frozen else logits, hints
        )
        if graph.obstacle and not self._has_warned:
            self._has_warned = True
            graph.warn_if_whole(call, f"the {self._name}'s logits", stacklevel=3)
        return graph
