"""Losses for mlx-lm's models that never hold all the logits."""

import warnings
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ._arguments import Call
from ._linear.losses import token_stats_of
from ._lm.objective import Objective, counts_first_pad
from ._lm.split import NoHead, Split, count_classes, find_split
from ._token_stats import TokenStats, token_stats

__all__ = ["make_loss", "make_token_stats"]


def make_loss(
    model: nn.Module,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    train_on_pad: bool | None = None,
    teacher: nn.Module | None = None,
    distill_weight: float | None = None,
    temperature: float | None = None,
    chunk_size: int | None = None,
) -> Callable[[nn.Module, mx.array, mx.array], tuple[mx.array, mx.array]]:
    """A loss to pass as `loss=` to mlx-lm's `train` and `evaluate`, in place of `default_loss`.

    This finds the model's head, which needs an evaluation, so call it outside `mx.compile`. If it
    finds none, it warns, and the loss takes the model's whole logits.

    Args:
        model: Maps tokens of shape `(batch, length)` to logits.
        label_smoothing: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        train_on_pad: Whether each row's first padding token counts. By default it does if it does
            in the installed mlx-lm.
        teacher: A model with the same vocabulary. The loss is then `(1 - distill_weight) *
            cross-entropy + distill_weight * temperature**2 * KL(teacher || model)`.
        distill_weight: From 0 to 1; by default 0.5.
        temperature: By default 1.
        chunk_size: As in `linear_cross_entropy`.

    Returns:
        `loss(model, batch, lengths)`, which gives the mean loss and the number of tokens in it.
    """
    call = Call("make_loss")
    objective = Objective.read(
        call, label_smoothing, z_loss, teacher is not None, distill_weight, temperature, chunk_size
    )
    counts_pad = counts_first_pad(call, train_on_pad)
    splits = [_split_or_warn(call, "model", model)]
    splits += [_split_or_warn(call, "teacher", teacher)] if teacher is not None else []
    if teacher is not None and count_classes(model) != count_classes(teacher):
        raise call.error(
            f"The model has {count_classes(model)} classes and the teacher "
            f"{count_classes(teacher)}. Student and teacher need the same vocabulary size."
        )
    teachers = [] if teacher is None else [teacher]

    def loss(model: nn.Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
        call = Call("loss")
        inputs, targets = _shift(call, "batch", batch)
        if call.array("lengths", lengths).shape != (len(batch), 2):
            raise call.error(
                f"lengths must hold each row's offset and length, in shape {(len(batch), 2)}, "
                f"not {lengths.shape}."
            )
        steps = mx.arange(1, batch.shape[1])
        counted = (lengths[:, :1] <= steps) & (steps < lengths[:, 1:] + counts_pad)
        labels = mx.where(counted, targets.astype(mx.int64), -1)
        return objective.mean(call, [model, *teachers], splits, inputs, labels), counted.sum()

    return loss


def make_token_stats(model: nn.Module) -> Callable[[nn.Module, mx.array], TokenStats]:
    """For DPO, GRPO and evaluation. Like `make_loss`, call it outside `mx.compile`.

    Returns:
        `stats(model, tokens)`, which gives the `TokenStats` of `tokens[:, 1:]`.
    """
    split = _split_or_warn(Call("make_token_stats"), "model", model)

    def stats(model: nn.Module, tokens: mx.array) -> TokenStats:
        call = Call("stats")
        inputs, targets = _shift(call, "tokens", tokens)
        if split is None:
            return token_stats(model(inputs), targets)
        return token_stats_of(call, split.source(call, model, inputs), targets.astype(mx.int64))

    return stats


def _split_or_warn(call: Call, name: str, model: object) -> Split | None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[{call.function}] {name} must be an MLX module, not {type(model).__name__}."
        )
    try:
        return find_split(call, model)
    except NoHead as reason:
        warnings.warn(
            f"[{call.function}] The {name}'s head was not found: {reason}. The loss will take its "
            "whole logits, which is right but needs more memory.",
            stacklevel=3,
        )
        return None


def _shift(call: Call, name: str, tokens: mx.array) -> tuple[mx.array, mx.array]:
    """The inputs, and the targets that follow them."""
    if call.array(name, tokens).ndim != 2 or not mx.issubdtype(tokens.dtype, mx.integer):
        raise call.error(
            f"{name} must be integers of shape (rows, length), not {tokens.dtype} of shape "
            f"{tokens.shape}."
        )
    return tokens[:, :-1], tokens[:, 1:]
