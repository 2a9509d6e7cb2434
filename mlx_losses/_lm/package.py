"""Imports the packages of the `lm` extra, which a user may lack."""

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

import mlx.core as mx

from .._arguments.call import Call

_Item = TypeVar("_Item")


def import_mlx_lm(call: Call, module: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"[{call.function}] This needs mlx-lm ({error}). Install mlx-losses with its `lm` "
            "extra, or run: pip install mlx-lm"
        ) from error


def progress(items: Iterable[_Item], title: str, count: int | None = None) -> Iterable[_Item]:
    """Shows a progress bar, on the first rank only."""
    from tqdm import tqdm

    return tqdm(items, title, count, disable=mx.distributed.init().rank() != 0)
