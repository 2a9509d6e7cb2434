"""What the tests share. No test lives here."""

from pathlib import Path

import mlx.core as mx

ROOT = Path(__file__).resolve().parents[2]
MLX = Path(mx.__file__).parent
