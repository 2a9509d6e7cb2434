"""csrc/mlx_internals/ holds all that leans on MLX's internals, each with releases and a test."""

import re

import pytest

from mlx_losses._commands import check
from mlx_losses._releases import ABI_BY_MLX, NEWEST_MLX

from support import ROOT

HOME = ROOT / "csrc/mlx_internals"
SOURCES = {path: path.read_text() for path in sorted((ROOT / "csrc").rglob("*.*"))}
COMMENTS = " ".join(re.findall(r"// (.*)", "\n".join(SOURCES.values())))
ASSUMPTIONS = re.findall(r"Assumes \(MLX ([\d.]+)(?: to ([\d.]+))?; test: (\w+)\)", COMMENTS)
# Later releases offer a public function for this.
OUTDATED = {("0.32.3", "shared_logits_are_kept")}


def test_every_assumption_is_well_formed_and_at_home():
    assert len(ASSUMPTIONS) == COMMENTS.count("Assumes") > 0
    assert {path.parent for path, text in SOURCES.items() if "Assumes" in text} == {HOME}


@pytest.mark.parametrize("first, last, test", ASSUMPTIONS)
def test_an_assumption_names_its_releases_and_its_test(first, last, test):
    assert first in ABI_BY_MLX
    assert (last or first) == NEWEST_MLX or (last, test) in OUTDATED
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert test in check.checks() or f"def {test}(" in tests


def test_no_other_file_edits_the_graph_or_reaches_the_scheduler():
    calls = r"set_tracer|is_tracer|set_siblings|set_status|detach\(|use_count"
    edits = r"& \w+ = \w+\.primitive_ptr|inputs\(\)(\[\w+\] =|\.(push_back|erase|resize|clear))"
    leaning = [p for p, t in SOURCES.items() if re.search(f"{calls}|{edits}|scheduler::", t)]
    assert {path.parent for path in leaning} == {HOME}
