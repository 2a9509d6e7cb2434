"""The releases of MLX that the source is tested with, and the nanobind that each one needs.

The build reads this file too, so it imports nothing.
"""

# Two modules can pass arrays to each other only if their nanobinds have the same ABI version.
NANOBIND_BY_ABI = {21: "nanobind==2.15.0", 22: "nanobind==3.1.0"}

# Oldest first. The requirements in pyproject.toml allow the same range.
ABI_BY_MLX = {"0.32.2": 21, "0.32.3": 22, "0.32.4": 22, "0.32.5": 22}
OLDEST_MLX, *_, NEWEST_MLX = ABI_BY_MLX
