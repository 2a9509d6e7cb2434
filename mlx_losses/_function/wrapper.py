"""The public function `chunked`."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

import mlx.core as mx

from .. import _core
from .._arguments.call import Call
from .._arguments.hints import Hints
from .._lazy import matmuls
from .._proof import parts
from .passes import run_in_chunks

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

LEAST_BYTES = 32 << 20
# Smaller matmuls with this many classes count together, as the steps of a decoder or codebooks do.
_FEWEST_CLASSES = 1024


@overload
def chunked(
    function: Callable[_Arguments, _Result],
    *,
    chunk_size: int | None = None,
    max_counted: int | None = None,
) -> Callable[_Arguments, _Result]: ...
@overload
def chunked(
    *, chunk_size: int | None = None, max_counted: int | None = None
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...


def chunked(
    function: Any = None, *, chunk_size: int | None = None, max_counted: int | None = None
) -> Any:
    """Has a loss function, unchanged, run without ever holding all its logits.

    The function is called once. Whatever it computes row by row from a head, a model's last matmul,
    then runs a chunk of tokens at a time, in one pass. Cross-entropy gets our kernel, and rows that
    are only multiplied by zero reach no matmul. Results and gradients stay the same, up to
    rounding. If an op needs all the logits, this warns once, and leaves that head as it is.

    Paper: a head and its loss in chunks, Hsu et al., arXiv:2410.10989.

    Args:
        function: Takes anything, and returns any tree of arrays. Without it, this is a decorator.
        chunk_size: As in `lazy`. Without it, a head with under 32 MiB of logits is left alone.
        max_counted: As in `lazy`, for each head that has a mask.
    """
    call = Call("chunked", mx.Device(mx.cpu))
    hints = Hints.read(call, chunk_size, max_counted)
    if function is None:
        return functools.partial(chunked, chunk_size=chunk_size, max_counted=max_counted)
    if not callable(function):
        raise TypeError(
            f"[chunked] function must be callable, not {type(function).__name__}. Wrap the loss "
            "function itself, or pass logits to lazy()."
        )
    has_warned = False

    # A module's attributes are no part of the wrapper.
    @functools.wraps(function, updated=())
    def run(*arguments: Any, **keywords: Any) -> Any:
        nonlocal has_warned
        results = function(*arguments, **keywords)
        if (reason := _edit(_arrays_in(results, set()), hints)) and not has_warned:
            has_warned = True
            warnings.warn(
                f"[chunked] A head cannot run in chunks: {reason}. Its logits stay whole, which is "
                "right but needs more memory.",
                stacklevel=2,
            )
        return results

    return run


def _arrays_in(tree: object, seen: set[int]) -> list[mx.array]:
    if isinstance(tree, mx.array):
        return [tree]
    if id(tree) in seen:
        return []
    seen.add(id(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    elif isinstance(tree, Mapping | list | tuple):
        children = list(tree.values() if isinstance(tree, Mapping) else tree)
    else:
        return []
    return [x for child in children for x in _arrays_in(child, seen)]


def _edit(results: list[mx.array], hints: Hints) -> str | None:
    """Edits the graph. Returns why a head that is worth chunks was left, if one was."""
    heads = _core.last_matmuls(results)
    by_width: Counter[int] = Counter()
    for x in heads:
        by_width[x.shape[-1]] += x.nbytes * (x.shape[-1] >= _FEWEST_CLASSES)
    if hints.chunk_size is None:
        heads = [x for x in heads if max(x.nbytes, by_width[x.shape[-1]]) >= LEAST_BYTES]
    heads = [x for x in heads if x.size and _op(x).name in matmuls.NAMES]
    if not heads:
        return None
    call = Call("chunked", _op(heads[0]).stream)
    if not (call.may_use(parts.CHUNKS) and call.may_use(parts.FUNCTIONS)):
        return None
    # A matmul that narrows is the end of a model's layer, which no one takes for a head.
    widening = {_core.identity(x) for x in heads if x.shape[-1] > _core.inputs_of(x)[0].shape[-1]}
    if _core.is_shapeless():
        return "mx.compile(shapeless=True) hides the number of tokens" if widening else None
    for reason, left in run_in_chunks(call, results, heads, hints).items():
        if widening.intersection(map(_core.identity, left)):
            return str(reason)
    return None


def _op(x: mx.array) -> _core.Op:
    op = _core.op_of(x)
    assert op
    return op
