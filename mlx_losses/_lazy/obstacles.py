"""Why the reader may not get from an array to one graph."""

import mlx.core as mx

from .. import _core
from .rows import Numbers

# Of the different heads that the rows of one array may come from.
MOST_PARTS = 64


class NoHead(Exception):
    """Says why no head can be read."""


class Mixed(Exception):
    """The rows come from several heads, as those of several codebooks do."""

    def __init__(self, heads: Numbers) -> None:
        self.heads = heads  # A number for each row.

    @staticmethod
    def unless_one(heads: Numbers) -> int:
        if (heads != heads[0]).any():
            raise Mixed(heads)
        return int(heads[0])


def in_the_way(x: mx.array) -> NoHead:
    op = _core.op_of(x)
    if op is None or op.may_be_argument:
        return NoHead("they come from no matmul, but from an evaluated array or an argument")
    return NoHead(f"the op {op.name}, with a result of shape {x.shape}, is in the way")
