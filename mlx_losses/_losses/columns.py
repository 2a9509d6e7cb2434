"""Takes apart the results of a loss that has several for each row."""

import mlx.core as mx
import numpy as np

from .._arguments.call import Call


def split_columns(call: Call, results: mx.array) -> list[mx.array]:
    """Splits the last axis into one array per column.

    It uses masks, as the gradient of a slice needs fixed shapes, and that of a gather has no jvp.
    """
    s, masks = call.stream, np.eye(results.shape[-1], dtype=bool)
    return [mx.where(mx.array(mask), results, 0, stream=s).sum(-1, stream=s) for mask in masks]
