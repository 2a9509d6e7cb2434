"""The public linear losses. Each is a loss on logits, run by the one chunk driver."""

from dataclasses import replace
from typing import Literal

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

from .. import _core, _options
from .._arguments import Call
from .._cross_entropy import cross_entropy_rows
from .._labels import Targets, as_labels, read_targets, squeeze_hint
from .._options import Scaling
from .._reduction import REDUCTIONS, place_class_weights, reduce
from .._shards import Shards
from .._token_stats import TokenStats, check_class_count, from_columns
from .driver import Rows, by_chunks
from .head import AnyHead, Source, read_source
from .matrix import Matrix

Reduction = Literal["none", "mean", "sum"]

# Ranks exchange once per chunk, so their chunks must not depend on their machines.
_SHARDED_CHUNK_SIZE = 1024


def linear_cross_entropy(
    hidden: mx.array,
    head: AnyHead,
    targets: Targets,
    *,
    weights: mx.array | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    ignore_index: int | None = None,
    class_weights: mx.array | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    vocab_group: mx.distributed.Group | None = None,
) -> mx.array:
    """`cross_entropy` of the logits that `head` gives for `hidden`, without holding them all.

    Args:
        hidden: The states that go into the head, of shape `(..., D)`.
        head: A `(classes, D)` array, a module that maps rows to logits, or a `Head`. Whichever of
            its arrays are being differentiated get their gradients.
        targets: Class indices, of shape `(...)`.
        chunk_size: How many tokens' logits to hold at a time. The default suits the device.
        vocab_group: Its ranks hold equal, consecutive slices of the head's rows, and the same
            `hidden`, whose gradient is summed over them.

    The other arguments are those of `cross_entropy`.
    """
    call = Call("linear_cross_entropy")
    source = read_source(call, hidden, head)
    labels = _read_labels(call, source, targets, ignore_index)
    call.choice("reduction", reduction, REDUCTIONS)
    classes = source.projection.classes
    if shards := Shards.read(call, vocab_group, classes):
        if not isinstance(source.projection, Matrix):
            # Its ranks might share a parameter, whose gradient we would not know to sum.
            raise call.error("vocab_group needs a head that is an array, a Linear or an Embedding.")
        source = replace(source, hidden=sum_gradients(shards.group)(source.hidden))
        classes, chunk_size = (
            shards.classes,
            _SHARDED_CHUNK_SIZE if chunk_size is None else chunk_size,
        )
    by_class = _options.class_weights(call, class_weights, classes)
    rows = cross_entropy_rows(call, source.scaling, label_smoothing, z_loss, shards)
    dtype = source.projection.dtype
    in_rows, in_mean = place_class_weights(call, by_class, labels, reduction, z_loss, dtype)
    losses = by_chunks(call, rows, [source], [labels], in_rows, chunk_size)
    return reduce(call, losses, weights, reduction, labels, *in_mean)


def linear_token_stats(
    hidden: mx.array,
    head: AnyHead,
    targets: Targets,
    *,
    ignore_index: int | None = None,
    chunk_size: int | None = None,
) -> TokenStats:
    """`token_stats` without holding all the logits. `linear_cross_entropy` has the arguments."""
    call = Call("linear_token_stats")
    source = read_source(call, hidden, head)
    labels = _read_labels(call, source, targets, ignore_index)
    return token_stats_of(call, source, labels, chunk_size)


def linear_kl_div(
    hidden: mx.array,
    head: AnyHead,
    teacher_hidden: mx.array,
    teacher_head: AnyHead,
    *,
    reduction: Reduction = "none",
    weights: mx.array | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    chunk_size: int | None = None,
) -> mx.array:
    """KL(teacher || student), without holding all the logits of either.

    The two need the same tokens and classes, but not the same hidden size. The teacher gets no
    gradient.

    Args:
        temperature: Divides both sets of logits, after their heads' caps.
        reverse: Gives KL(student || teacher).

    The other arguments are those of `linear_cross_entropy`.
    """
    call = Call("linear_kl_div")
    if not isinstance(reverse, bool):
        raise call.error(f"reverse must be True or False, not {reverse!r}.")
    pair = _read_pair(call, hidden, head, teacher_hidden, teacher_head)
    return _diverge(call, pair, float(reverse), temperature, weights, reduction, chunk_size)


def linear_js_div(
    hidden: mx.array,
    head: AnyHead,
    teacher_hidden: mx.array,
    teacher_head: AnyHead,
    *,
    reduction: Reduction = "none",
    weights: mx.array | None = None,
    temperature: float = 1.0,
    beta: float = 0.5,
    chunk_size: int | None = None,
) -> mx.array:
    """`js_div` with the teacher's share `beta`. `linear_kl_div` has the other arguments."""
    call = Call("linear_js_div")
    beta = _options.share(call, "beta", beta)
    pair = _read_pair(call, hidden, head, teacher_hidden, teacher_head)
    return _diverge(call, pair, beta, temperature, weights, reduction, chunk_size)


def _diverge(
    call: Call,
    pair: list[Source],
    beta: float,
    temperature: float,
    weights: mx.array | None,
    reduction: str,
    chunk_size: int | None,
) -> mx.array:
    call.choice("reduction", reduction, REDUCTIONS)
    rows = divergence_rows(call, [source.scaling for source in pair], temperature, beta)
    return reduce(call, by_chunks(call, rows, pair, chunk_size=chunk_size), weights, reduction)


def token_stats_of(
    call: Call, source: Source, labels: mx.array, chunk_size: int | None = None
) -> TokenStats:
    check_class_count(call, source.projection.classes)
    options = _core.Options(inputs=source.scaling.side())

    def rows(*operands: mx.array) -> mx.array:
        return call.apply("token_stats", list(operands), options)

    return from_columns(call, by_chunks(call, rows, [source], [labels], chunk_size=chunk_size))


def divergence_rows(call: Call, pair: list[Scaling], temperature: float, beta: float) -> Rows:
    """At the ends of `beta`, KL in one direction or the other."""
    temperature = _options.positive(call, "temperature", temperature)
    order = -1 if beta == 1 else 1
    inputs, targets = (scaling.side(temperature) for scaling in pair[::order])
    options = _core.Options(inputs=inputs, targets=targets, beta=beta)
    name = "js_logits" if 0 < beta < 1 else "kl_logits"
    return lambda *logits: call.apply(name, list(logits[::order]), options)


def _read_pair(
    call: Call, hidden: object, head: object, teacher_hidden: object, teacher_head: object
) -> list[Source]:
    pair = [
        read_source(call, hidden, head),
        read_source(call, teacher_hidden, teacher_head, "teacher_"),
    ]
    ours, theirs = ((*source.hidden.shape[:-1], source.projection.classes) for source in pair)
    if ours != theirs:
        what = "tokens" if ours[-1] == theirs[-1] else "vocabulary size"
        raise call.error(
            f"The student's logits would have shape {ours}, and the teacher's {theirs}. Student "
            f"and teacher need the same {what}."
        )
    return pair


def _read_labels(
    call: Call, source: Source, targets: Targets, ignore_index: int | None
) -> mx.array:
    given, shape = read_targets(call, targets), source.hidden.shape
    if given.shape != shape[:-1]:
        raise call.error(
            f"targets of shape {given.shape} do not fit hidden of shape {shape}. Pass class "
            f"indices of shape {shape[:-1]}.{squeeze_hint(given.shape, shape[:-1])}"
        )
    return as_labels(call, given, ignore_index)
