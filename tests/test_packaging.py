"""The package as a user gets it, with no checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from toolchain import ROOT, run

from mlx_losses import _build


def import_error(folder, python=sys.executable, *options, **environment):
    command = [python, *options, "-c", "import mlx_losses"]
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True
    )
    last_line = done.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: [mlx_losses] ")
    return last_line


@pytest.mark.parametrize(
    "core, phrase",
    [("__version__ = '0.1.2'", "MLX 0.1.2 is installed"), ("import libmlx", "importing it failed")],
    ids=["wrong", "broken"],
)
def test_another_mlx_names_the_cure(tmp_path, core, phrase):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/__init__.py").touch()
    (tmp_path / "mlx/core.py").write_text(core)
    message = import_error(tmp_path)
    assert phrase in message
    assert "pip install 'mlx" in message
    assert f"=={_build.MLX_VERSION}'" in message


def test_source_folder_names_the_cure(tmp_path):
    shutil.copytree(ROOT / "mlx_losses", tmp_path / "mlx_losses")
    message = import_error(tmp_path, sys.executable, "-S")
    assert "source folder" in message
    assert "pip install -e" in message


def test_wheel_from_the_sdist_works_in_a_new_environment(tmp_path):
    # `build` makes the wheel from the sdist. Optimizing it would only take time.
    quick = "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-Og"
    run(sys.executable, "-m", "build", quick, "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    files = [Path(name) for name in zipfile.ZipFile(wheel).namelist()]
    assert {file.parts[0] for file in files if "dist-info" not in str(file)} == {"mlx_losses"}
    assert Path("mlx_losses/py.typed") in files
    assert any(file.match("mlx_losses/_core.*.so") for file in files)

    run(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    if sys.platform == "linux":
        run(python, "-m", "pip", "install", wheel)
        assert "mlx[cpu]" in import_error(tmp_path, python)
    run(python, "-m", "pip", "install", f"{wheel}[cpu]")
    script = """
import mlx.core as mx, mlx_losses as ml
grad = mx.grad(lambda x: ml.cross_entropy(x, 0))(mx.zeros(2))
print(grad.tolist(), ml._core.take_kernel_counts()[1])
"""
    assert run(python, "-c", script, cwd=tmp_path) == "[-0.5, 0.5] 1\n"
    assert "source folder" in import_error(ROOT, python)
