"""Runs a head and a loss on one chunk of tokens at a time, so that the logits are never whole."""
