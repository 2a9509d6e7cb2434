"""The options that `lora` adds to mlx-lm's. Each is a flag, and a key in the config file."""

import argparse
from collections.abc import Container
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..._arguments.call import Call
from ..._arguments.hints import Hints
from ..._lm.batches import counts_first_pad
from ..._lm.objective import DIVERGENCES, Objective
from ..common import warn

_NEED_A_TEACHER = ("distill_weight", "temperature", "divergence")
# mlx-lm reads these keys, although it has no flag or default for them.
_DATASET_KEYS = (
    "hf_dataset",
    "chat_feature",
    "completion_feature",
    "prompt_feature",
    "text_feature",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds our flags. Each is None unless given, which lets mlx-lm take it from a config file."""
    add = parser.add_argument_group("the loss").add_argument
    add("--label-smoothing", type=float, metavar="SHARE", help="Default: 0.")
    add("--z-loss", type=float, metavar="FACTOR", help="Default: 0.")
    add(
        "--train-on-pad",
        action=argparse.BooleanOptionalAction,
        help="Count each row's first padding token. mlx-lm does, and by default this does not.",
    )
    add(
        "--token-mean",
        action="store_true",
        default=None,
        help="Weigh every token alike, across accumulated batches and ranks.",
    )
    add("--teacher", metavar="MODEL", help="A folder or Hugging Face repo to distill from.")
    add(
        "--teacher-cache",
        metavar="DIR",
        help="Store the teacher's hidden states here, and train without it in memory.",
    )
    add("--divergence", choices=DIVERGENCES, help="From the teacher. Default: kl.")
    add("--distill-weight", type=float, metavar="SHARE", help="The teacher's share. Default: 0.5.")
    add("--temperature", type=float, help="Of the distillation. Default: 1.")
    add("--chunk-size", type=int, metavar="TOKENS", help="Whose logits are held at a time.")


@dataclass(frozen=True)
class LossOptions:
    shaping: dict[str, Any]  # The arguments of `make_loss` that apply to training alone.
    train_on_pad: bool
    chunk_size: int | None
    token_mean: bool
    teacher: str | None
    teacher_cache: str | None

    @staticmethod
    def read(
        call: Call, args: SimpleNamespace, flags: dict[str, Any], known: Container[str]
    ) -> "LossOptions":
        """Checks `args`, which holds the `flags`, the config file and mlx-lm's `known` defaults."""
        for key in vars(args):
            if key not in flags and key not in known and key not in _DATASET_KEYS:
                warn(call, f"Nothing reads the config key {key!r}.")
        for key, kind in [("teacher", str), ("teacher_cache", str), ("token_mean", bool)]:
            if not isinstance(getattr(args, key), kind | None):
                raise call.error(f"{key} must be a {kind.__name__}, not {getattr(args, key)!r}.")

        has_teacher = bool(args.teacher or args.teacher_cache)
        distilling = {key: getattr(args, key) for key in _NEED_A_TEACHER}
        for key, value in distilling.items():
            # A config for stock mlx-lm may hold such a key for another purpose.
            if not has_teacher and value is not None and flags[key] is None:
                warn(call, f"Nothing reads the config key {key!r}, as there is no teacher.")
                distilling[key] = None
        distilling["divergence"] = distilling["divergence"] or "kl"
        objective = Objective.read(
            call, args.label_smoothing or 0.0, args.z_loss or 0.0, has_teacher, **distilling
        )
        in_force = "label_smoothing", "z_loss", *(_NEED_A_TEACHER if has_teacher else ())
        return LossOptions(
            {key: getattr(objective, key) for key in in_force},
            counts_first_pad(call, args.train_on_pad),
            Hints.read(call, args.chunk_size).chunk_size,
            bool(args.token_mean),
            args.teacher or None,
            args.teacher_cache or None,
        )

    def __str__(self) -> str:
        others = {key: value for key, value in vars(self).items() if key != "shaping"}
        pairs = (self.shaping | others).items()
        return ", ".join(f"{key}={value}" for key, value in pairs if value is not None)
