"""scikit-build-core, with the MLX and the nanobind to build against as further requirements.

A build serves one release of MLX. pip keeps a release that is installed and allowed, and otherwise
installs the newest one allowed, so the build makes the same choice.
"""

import runpy
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _installed_mlx() -> str:
    """Returns the installed MLX's version, or nothing. `-E` lifts pip's build isolation."""
    script = "from importlib.metadata import version; print(version('mlx'))"
    found = subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True)
    return found.stdout.strip()


def _requirements() -> list[str]:
    releases, mlx = runpy.run_path("mlx_losses/_releases.py"), _installed_mlx()
    if mlx not in releases["ABI_BY_MLX"]:
        mlx = releases["NEWEST_MLX"]
    nanobind = releases["NANOBIND_BY_ABI"][releases["ABI_BY_MLX"][mlx]]
    return [f"mlx=={mlx}", f"mlx-cpu=={mlx}; platform_system == 'Linux'", nanobind]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _requirements()
