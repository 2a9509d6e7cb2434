"""What `mlx_losses.lm` needs to take a language model apart."""
