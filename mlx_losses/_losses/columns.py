"""Takes apart the results of a loss that has several for each row."""

import mlx.core as mx
import numpy as np

from .._arguments.call import Call

# A kernel hands a predicted class over as a float32.
_MOST_CLASSES = 2**24


def split_columns(call: Call, results: mx.array) -> list[mx.array]:
    """Splits the last axis into one array per column.

    It uses masks, as the gradient of a slice needs fixed shapes, and that of a gather has no jvp.
    """
    s, masks = call.stream, np.eye(results.shape[-1], dtype=bool)
    return [mx.where(mx.array(mask), results, 0, stream=s).sum(-1, stream=s) for mask in masks]


def check_predictable(call: Call, classes: int) -> None:
    if not 1 <= classes <= _MOST_CLASSES:
        raise call.error(f"There must be 1 to {_MOST_CLASSES} classes, not {classes}.")


def as_prediction(call: Call, column: mx.array, labels: mx.array) -> mx.array:
    """Converts a column of classes to int32. Rows that no kernel saw hold 0 or NaN, and get -1."""
    with mx.stream(call.stream):
        column = mx.stop_gradient(column)
        return mx.where((labels >= 0) & (column >= 0), column, -1).astype(mx.int32)
