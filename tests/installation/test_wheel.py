"""What an installed wheel holds. `.ci/other-builds` builds one from the sdist, and runs this."""

from importlib.metadata import files
from pathlib import Path

import pytest

import mlx_losses

from support import ROOT

pytestmark = pytest.mark.skipif(
    Path(mlx_losses.__file__).is_relative_to(ROOT / "mlx_losses"), reason="this is no wheel"
)


def test_it_holds_the_package_and_what_rebuild_needs():
    held = {Path(file) for file in files("mlx-losses") if "dist-info" not in str(file)}
    assert {file.parts[0] for file in held if file.name != "mlx_losses"} == {"mlx_losses"}
    assert Path("mlx_losses/py.typed") in held
    sources = [path for name in ("csrc", "metal") for path in (ROOT / name).rglob("*.*")]
    assert {"mlx_losses/_source" / path.relative_to(ROOT) for path in sources} < held
