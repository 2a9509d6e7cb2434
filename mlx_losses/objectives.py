"""Objectives for preference and policy training, in ordinary MLX ops on token log-probabilities."""

from ._objectives.pairs import dpo, orpo, simpo
from ._objectives.policies import group_advantages, grpo

__all__ = ["dpo", "group_advantages", "grpo", "orpo", "simpo"]
