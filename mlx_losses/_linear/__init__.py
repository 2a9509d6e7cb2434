"""Losses that never hold all the logits: they read a head, and run it on chunks of tokens."""
