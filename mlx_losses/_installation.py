"""Checks, on import, that the extension is built and that its MLX is installed.

With any other MLX, loading it would fail on a missing symbol or crash later.
"""

import sys
from pathlib import Path


def _mlx_it_was_built_for() -> str:
    try:
        from ._build import MLX_VERSION
    except ModuleNotFoundError:
        folder = Path(__file__).parent
        raise ImportError(
            f"[mlx_losses] {folder} is a source folder without the built extension, and it hides "
            "any installed copy. Run Python from another folder, or build this one in place: "
            f"pip install -e {folder.parent}"
        ) from None
    return MLX_VERSION


def _install_command(version: str) -> str:
    if sys.platform == "darwin":
        return f"pip install 'mlx=={version}'"
    return f"pip install 'mlx[cpu]=={version}' (for an NVIDIA GPU, 'mlx[cuda]=={version}')"


def _check() -> None:
    needed = _mlx_it_was_built_for()
    try:
        import mlx.core as mx
    except ImportError as error:
        raise ImportError(
            f"[mlx_losses] MLX {needed} is needed, but importing it failed ({error}). "
            f"Run: {_install_command(needed)}"
        ) from error
    found = getattr(mx, "__version__", "of an unknown version")
    if found != needed:
        raise ImportError(
            f"[mlx_losses] This build needs MLX {needed}, but MLX {found} is installed. "
            f"Run: {_install_command(needed)}"
        )


_check()
