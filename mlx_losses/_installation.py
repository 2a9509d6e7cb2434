"""Checks, on import, that the extension is built, and built for the MLX that is installed.

With any other MLX, loading it would fail on a missing symbol, or crash or hang later.
"""

import sys
from pathlib import Path

from ._releases import NEWEST_MLX

REBUILD = "python -m mlx_losses rebuild"


def is_needed() -> bool:
    """Says whether to load the extension. The commands `rebuild` and `--version` do without.

    `python -m` imports the package before its `__main__`, and shows "-m" as the program meanwhile.
    """
    is_command = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].endswith("mlx_losses")
    is_command |= Path("".join(sys.argv[:1])).name == "mlx_losses"
    return not (is_command and sys.argv[1:2] in (["rebuild"], ["--version"]))


def built_folder() -> Path:
    """Finds the extension and its sources. An editable install has its Python files elsewhere."""
    for folder in map(Path, sys.modules["mlx_losses"].__path__):
        if (folder / "_source").is_dir():
            return folder
    folder = Path(__file__).parent
    raise ImportError(
        f"[mlx_losses] {folder} is a source folder without the built extension, and it hides "
        "any installed copy. Run Python from another folder, or build this one in place: "
        f"pip install -e {folder.parent}"
    )


def install_command(version: str) -> str:
    if sys.platform == "darwin":
        return f"pip install 'mlx=={version}'"
    return f"pip install 'mlx[cpu]=={version}' (for an NVIDIA GPU, 'mlx[cuda]=={version}')"


def mlx_version(wanted: str = NEWEST_MLX) -> str:
    try:
        import mlx.core as mx
    except ImportError as error:
        raise ImportError(
            f"[mlx_losses] MLX is needed, but importing it failed ({error}). "
            f"Run: {install_command(wanted)}"
        ) from error
    return getattr(mx, "__version__", "of an unknown version")


def _unusable(error: ImportError) -> ImportError:
    return ImportError(
        f"[mlx_losses] The extension in {built_folder()} cannot be loaded ({error}). Run: {REBUILD}"
    )


def check() -> None:
    try:
        from ._build import MLX_VERSION, NANOBIND_VERSION
    except ImportError as error:
        raise _unusable(error) from None
    if (found := mlx_version(MLX_VERSION)) != MLX_VERSION:
        raise ImportError(
            f"[mlx_losses] This build is for MLX {MLX_VERSION}, but MLX {found} is installed. "
            f"To build for it, run: {REBUILD}. To go back, run: {install_command(MLX_VERSION)}"
        )
    import mlx.core as mx

    try:
        from ._core import is_dtype
    except ImportError as error:
        raise _unusable(error) from None
    if not is_dtype(mx.float32):
        raise ImportError(
            f"[mlx_losses] This build's nanobind {NANOBIND_VERSION} cannot exchange arrays with "
            f"the nanobind that MLX {found} was built with. Run: {REBUILD}"
        )
