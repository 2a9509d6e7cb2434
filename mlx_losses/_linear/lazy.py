"""Lazy logits: the public object, and what the losses find in it."""

import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias

import mlx.core as mx

from .._arguments import Call
from .._options import Hints, Scaling
from . import reader
from .forms import broadcast, split_scaling
from .terms import Term


@dataclass(frozen=True)
class Source:
    """Logits that a loss may take by chunks of tokens."""

    whole: mx.array
    term: Term  # The same, for any chunk. Without a head, it only cuts rows from `whole`.
    hints: Hints
    is_chunked: bool = False
    obstacle: str | None = None  # Why no head could be read.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.whole.dtype

    @staticmethod
    def read(call: Call, logits: mx.array, hints: Hints) -> "Source":
        if logits.size == 0:  # Before 0.32.5, MLX crashes on some empty matmuls.
            return Source.of_array(call, mx.zeros(logits.shape, logits.dtype), logits.shape)
        logits = copy(logits)  # The caller may assign to theirs.
        try:
            return Source(logits, reader.read_head(logits), hints, is_chunked=True)
        except reader.NoHead as reason:
            whole = Source.of_array(call, logits, logits.shape)
            return replace(whole, hints=hints, obstacle=str(reason))

    @staticmethod
    def of_array(call: Call, x: mx.array, shape: tuple[int, ...]) -> "Source":
        with mx.stream(call.stream):
            whole = x if x.shape == shape else mx.broadcast_to(x, shape)
            return Source(whole, broadcast(x, shape), Hints())

    def warn_if_whole(self, call: Call, name: str, stacklevel: int) -> None:
        """`stacklevel` is as the caller would pass it to `warnings.warn`."""
        if self.obstacle:
            warnings.warn(
                f"[{call.function}] No head can be read from {name}: {self.obstacle}. The loss "
                "will take whole logits, which is right but needs more memory.",
                stacklevel=stacklevel + 1,
            )


Logits: TypeAlias = mx.array | Source


class LazyLogits:
    """What `lazy` returns. It is no array: pass it to a loss in the place of the logits."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def dtype(self) -> mx.Dtype:
        return self._source.dtype

    @property
    def is_chunked(self) -> bool:
        """False if no head could be read, so that a loss takes the whole logits."""
        return self._source.is_chunked

    def __repr__(self) -> str:
        return f"LazyLogits(shape={self.shape}, dtype={self.dtype}, is_chunked={self.is_chunked})"


def lazy(
    logits: mx.array, *, chunk_size: int | None = None, max_counted: int | None = None
) -> LazyLogits:
    """Has a loss compute these logits a chunk of tokens at a time, and never hold them all.

    The loss and every gradient are those of the same call on `logits`. The head, from the last
    matmul on, is read from the ops that MLX has recorded. If that fails, this warns, and the loss
    takes the whole logits. Rows that the loss ignores reach no matmul.

    Args:
        logits: An array that has not been evaluated, with the classes along its last axis. Slice
            and scale it first, and call this last.
        chunk_size: How many tokens' logits to hold at a time. The default suits the device.
        max_counted: A promise that at most this many rows are not ignored. Under `mx.compile` and
            `mx.vmap` a loss cannot count them, and needs this to skip the others. If more count,
            every result is NaN.
    """
    call = Call("lazy", mx.Device(mx.cpu) if _is_double(logits) else None)
    hints = Hints.read(call, chunk_size, max_counted)
    if call.array("logits", logits).ndim == 0:
        raise call.error("logits must have shape (..., classes), not ().")
    source = Source.read(call, call.floats("logits", logits), hints)
    source.warn_if_whole(call, "the logits", stacklevel=2)
    return LazyLogits(source)


def _is_double(x: object) -> bool:
    return isinstance(x, mx.array) and x.dtype == mx.float64


def read_logits(call: Call, name: str, given: object) -> Logits:
    if not isinstance(given, LazyLogits):
        return call.floats(name, given)
    call.array(name, given._source.whole)
    return given._source


def as_array(logits: Logits) -> mx.array:
    return logits.whole if isinstance(logits, Source) else logits


def check_last_axis(
    call: Call, sides: Sequence[Logits], axes: list[int], shape: tuple[int, ...]
) -> None:
    if axes != [len(shape) - 1] and any(isinstance(side, Source) for side in sides):
        raise call.error(
            f"Lazy logits have their classes along the last axis, so axis must be -1 for shape "
            f"{shape}. Move the classes there before lazy(), or pass the array itself."
        )


def fuse_scaling(logits: Logits, scaling: Scaling) -> tuple[Logits, Scaling]:
    """Moves a head's last scale and cap into the kernel's `scaling`, where they cost no pass."""
    if not (isinstance(logits, Source) and logits.is_chunked):
        return logits, scaling
    term, own = split_scaling(logits.term)
    both = own.then(scaling)
    return (logits, scaling) if both is None else (replace(logits, term=term), both)
