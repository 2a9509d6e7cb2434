"""What an unevaluated graph will run."""

import io
import re

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_losses import _core


def ops(*arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return re.findall(r'label ="(\w+)"', graph.getvalue())


def matmul_results(results):
    """Finds the result of each matmul under a tree of arrays."""
    pending, found = [array for _, array in tree_flatten(results)], {}
    while pending:
        node = pending.pop()
        if (op := _core.op_of(node)) and _core.identity(node) not in found:
            found[_core.identity(node)] = op.name, node
            pending += _core.inputs_of(node)
    return [x for name, x in found.values() if name in ("Matmul", "AddMM", "QuantizedMatmul")]


def matmuls(results):
    """Counts the multiplications of each matmul under a tree of arrays."""
    return [x.size * _core.inputs_of(x)[0].shape[-1] for x in matmul_results(results)]
