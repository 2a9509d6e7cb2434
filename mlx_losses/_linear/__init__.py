"""Losses that take hidden states and a head, and never hold all the logits."""
