"""Reads a model's head from logits that MLX has not evaluated yet."""
