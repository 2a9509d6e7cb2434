"""Downloads MLX for another platform, to build and link against."""

import sys
import zipfile

import mlx.core as mx

from support.compiler import cached
from support.processes import run


def mlx_back_end(package, platform):
    """Returns the `mlx` folder of another back end's wheel, at the installed version."""

    def make(folder):
        options = ["--no-deps", f"--platform={platform}", "-d", folder]
        run(sys.executable, "-m", "pip", "download", *options, f"{package}=={mx.__version__}")
        (path,) = folder.glob(f"*{platform}*.whl")
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if "metallib" not in n])
        path.unlink()

    return cached((package, mx.__version__, platform), make) / "mlx"
