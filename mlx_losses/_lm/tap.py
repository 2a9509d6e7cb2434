"""Looks into a model's calls, or changes it for a moment. Each block puts it back as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from .._arguments import is_float

_METHODS = ("__call__", "as_linear")


@dataclass(frozen=True)
class Use:
    """One finished call of a module."""

    module: nn.Module
    method: str
    arguments: tuple[Any, ...]  # Those by keyword too.
    result: Any


@contextmanager
def listening(modules: Iterable[nn.Module], listener: Callable[[Use], Any]) -> Iterator[None]:
    """The modules' callers get what `listener` returns.

    Each module takes on a subclass, which leaves the model's tree and parameters alone.
    """

    def overheard(base: type, name: str) -> Callable[..., Any]:
        def method(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            result = getattr(base, name)(module, *arguments, **keywords)
            return listener(Use(module, name, (*arguments, *keywords.values()), result))

        return method

    def subclass(base: type) -> type:
        names = [name for name in _METHODS if any(name in vars(c) for c in base.__mro__)]
        return type(base.__name__, (base,), {name: overheard(base, name) for name in names})

    originals = [(module, type(module)) for module in modules]
    subclasses = {base: subclass(base) for base in {base for _, base in originals}}
    try:
        for module, base in originals:
            object.__setattr__(module, "__class__", subclasses[base])
        yield
    finally:
        for module, base in originals:
            object.__setattr__(module, "__class__", base)


@contextmanager
def recording(modules: Iterable[nn.Module]) -> Iterator[list[Use]]:
    """The modules' calls, in the order that they finish."""
    uses = []

    def note(use: Use) -> Any:
        uses.append(use)
        return use.result

    with listening(modules, note):
        yield uses


@contextmanager
def mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Not through `model.train`, which makes some layers requantize their weights."""
    originals = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in originals:
            module._training = training
        yield
    finally:
        for module, was_training in originals:
            module._training = was_training


@contextmanager
def parameters_of_nan(model: nn.Module) -> Iterator[None]:
    """They take no memory unless something reads them."""

    def spoiled(array: mx.array) -> mx.array:
        nan = mx.array(mx.nan, array.dtype) if is_float(array) else None
        return array if nan is None else mx.broadcast_to(nan, array.shape)

    originals = model.parameters()
    try:
        model.update(tree_map(spoiled, originals))
        yield
    finally:
        model.update(originals)
