"""The results of a kernel that gives four for each row."""

import mlx.core as mx
import numpy as np

from ._arguments import Call


def split_columns(call: Call, results: mx.array) -> list[mx.array]:
    """By masks: the gradient of a slice needs fixed shapes, and that of a gather has no jvp."""
    s, masks = call.stream, np.eye(results.shape[-1], dtype=bool)
    return [mx.where(mx.array(mask), results, 0, stream=s).sum(-1, stream=s) for mask in masks]
