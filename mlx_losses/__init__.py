"""Fused losses for MLX: one kernel gives the loss and its gradient."""

# First, so that a broken installation is explained before anything trips on it.
from . import _installation  # noqa: F401
from ._cross_entropy import cross_entropy
from ._kl_div import kl_div
from ._labels import check_targets

__all__ = ["check_targets", "cross_entropy", "kl_div"]
