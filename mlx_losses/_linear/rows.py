"""Runs a loss over the rows of its logits: whole for arrays, and in chunks for lazy logits."""

import math
from collections.abc import Sequence

import mlx.core as mx

from .._arguments import Call
from .._options import Hints
from .driver import Driver, Rows
from .lazy import Logits, Source, as_array
from .matrix import Arrays
from .selection import Selection
from .terms import PerToken, Shared


def by_rows(
    call: Call,
    rows: Rows,
    sides: Sequence[Logits],
    labels: mx.array | None,
    shared: Sequence[mx.array] = (),
) -> Arrays:
    """`rows(*sides, labels, *shared)`, which must give zeros where a label is negative.

    The sides have one shape, and only they get gradients.
    """
    per_token = [] if labels is None else [labels]
    sources = [side for side in sides if isinstance(side, Source)]
    if not sources:
        return rows(*sides, *per_token, *shared)
    hints, shape = Hints.smallest([source.hints for source in sources]), sides[0].shape
    tokens = math.prod(shape[:-1])
    with mx.stream(call.stream):
        if any(source.is_chunked for source in sources):
            each = [s if isinstance(s, Source) else Source.of_array(call, s, shape) for s in sides]
            terms = [source.term for source in each]
            terms += [PerToken(x.flatten()) for x in per_token]
            terms += [Shared(mx.stop_gradient(x)) for x in shared]
            counted = None if labels is None else mx.stop_gradient(labels.flatten() >= 0)
            selection = Selection.of(tokens, counted, None if call.plain else hints.max_counted)
            fields = Driver(call, rows, terms, tokens, selection, hints.chunk_size).run()
            fields = [field.reshape(shape[:-1]) for field in fields]
        else:
            fields = rows(*map(as_array, sides), *per_token, *shared)
        if hints.max_counted is None or hints.max_counted >= tokens:
            return fields
        count = mx.array(tokens) if labels is None else mx.stop_gradient((labels >= 0).sum())
        # As a factor, NaN reaches the gradients too.
        return [field * mx.where(count > hints.max_counted, mx.nan, 1) for field in fields]
