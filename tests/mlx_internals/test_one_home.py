"""Only csrc/mlx_internals/ leans on MLX's internals."""

import re

from support import ROOT

HOME = ROOT / "csrc/mlx_internals"
SOURCES = {
    path: re.sub(r"//.*", "", path.read_text()) for path in sorted((ROOT / "csrc").rglob("*.*"))
}


def test_no_other_file_edits_the_graph_or_reaches_the_scheduler():
    calls = r"set_tracer|is_tracer|set_siblings|set_status|detach\(|use_count"
    edits = r"& \w+ = \w+\.primitive_ptr|inputs\(\)(\[\w+\] =|\.(push_back|erase|resize|clear))"
    leaning = [p for p, t in SOURCES.items() if re.search(f"{calls}|{edits}|scheduler::", t)]
    assert {path.parent for path in leaning} == {HOME}
