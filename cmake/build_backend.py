"""scikit-build-core, with the MLX and the nanobind to build against as further requirements.

A build serves one release of MLX. pip keeps a release that is installed and allowed, and otherwise
installs the newest one, so the build makes the same choice.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path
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


def _installed_mlx() -> list[str]:
    """Returns the installed MLX's version and folder, or nothing. `-E` lifts pip's isolation."""
    script = (
        "from importlib.metadata import distribution; mlx = distribution('mlx'); "
        "print(mlx.version, mlx.locate_file('mlx'), sep='\\n')"
    )
    found = subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True)
    return found.stdout.splitlines()


def _requirements() -> list[str]:
    releases = runpy.run_path("mlx_losses/_releases.py")
    version, folder = _installed_mlx() or ("", "")
    abi = releases["ABI_BY_MLX"].get(version) or releases["ABI_BY_MLX"][releases["NEWEST_MLX"]]
    wanted, nanobind = f">={releases['OLDEST_MLX']}", releases["NANOBIND_BY_ABI"][abi]
    # pip cannot fetch a development build. For one of those, the import asks for `rebuild`.
    if re.fullmatch(r"[\d.]+(post\d+)?", version) and not releases["is_too_old"](version):
        wanted = f"=={version}"
        for module in Path(folder).glob("core.*.so"):
            nanobind = releases["nanobind_for"](module)
    return [f"mlx{wanted}", f"mlx-cpu{wanted}; platform_system == 'Linux'", nanobind]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _requirements()
