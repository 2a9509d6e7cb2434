"""Imports mlx-lm, which is an extra."""

import importlib
from typing import Any

from .._arguments.call import Call


def import_mlx_lm(call: Call, module: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"[{call.function}] This needs mlx-lm ({error}). Install mlx-losses with its `lm` "
            "extra, or run: pip install mlx-lm"
        ) from error
