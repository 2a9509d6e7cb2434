"""The way into this package: runs a loss whole on arrays, and in chunks on lazy logits."""

import math
from collections.abc import Sequence

import mlx.core as mx

from .._arguments.call import Call
from .._arguments.hints import Hints
from .._lazy.logits import Logits, LogitsGraph, as_array
from .._lazy.nodes import PerToken, Shared
from .._lazy.rewrite import as_rows
from .driver import Arrays, Driver, RowLoss
from .selection import Selection


def map_rows(
    call: Call,
    row_loss: RowLoss,
    logits: Sequence[Logits],
    labels: mx.array | None,
    class_weights: mx.array | None = None,
    per_token: Sequence[mx.array] = (),
    steepness: float = 1.0,
) -> Arrays:
    """Returns `row_loss(*logits, *per_token, labels, class_weights)`, leaving out any None.

    The logits have one shape, and only they get gradients. Each array in `per_token` has one row
    for each of theirs, of any width. `labels` has one value per row, and `row_loss` must give zeros
    where that is negative. Every row uses all of `class_weights`. Apart from those, `steepness` is
    about the size of a logit's gradient under a cotangent of 1.
    """
    by_row, for_all = ([] if x is None else [x] for x in (labels, class_weights))
    others = [*per_token, *by_row, *for_all]
    graphs = [x for x in logits if isinstance(x, LogitsGraph)]
    if not graphs:
        return row_loss(*logits, *others)
    hints, shape = Hints.smallest([graph.hints for graph in graphs]), logits[0].shape
    tokens = math.prod(shape[:-1])
    with mx.stream(call.stream):
        if any(graph.is_chunked for graph in graphs):
            roots = [LogitsGraph.of(call, x, shape).root for x in logits]
            roots += [PerToken(as_rows(mx.stop_gradient(x))) for x in per_token]
            roots += [PerToken(x.flatten()) for x in by_row]
            roots += [Shared(mx.stop_gradient(x)) for x in for_all]
            counted = None if labels is None else mx.stop_gradient(labels.flatten() >= 0)
            bound = None if call.use_reference else hints.max_counted
            selection = Selection.of(tokens, counted, bound)
            slope = mx.array(steepness, mx.float32)
            if class_weights is not None:
                slope = mx.stop_gradient(slope * mx.abs(class_weights).max())
            results = Driver(call, row_loss, roots, selection, hints.chunk_size, slope).run()
            results = [result.reshape(shape[:-1] + result.shape[1:]) for result in results]
        else:
            results = row_loss(*map(as_array, logits), *others)
        if hints.max_counted is None or hints.max_counted >= tokens:
            return results
        count = mx.array(tokens) if labels is None else mx.stop_gradient((labels >= 0).sum())
        # As a factor, NaN reaches the gradients too.
        return [result * mx.where(count > hints.max_counted, mx.nan, 1) for result in results]
