"""`bench`: time and peak memory of every loss, beside its floor and its rivals."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import mlx.core as mx

from .. import machine
from . import cases, logits, report

# Takes most cases to 2 GB of logits, where a fast GPU's launch time no longer shows.
_LARGE = 16


def main(json_path: Path | None, only: str = "", large: bool = False) -> int:
    chosen = [case for case in cases.CASES if only in case.name]
    if not chosen:
        names = "; ".join(dict.fromkeys(case.name for case in cases.CASES))
        raise SystemExit(f"[bench] No case has {only!r} in its name. The names are: {names}.")
    if large:
        chosen = [replace(c, shape=(c.shape[0] * _LARGE, c.shape[1])) for c in chosen]
    # With MLX's small default cache on the CPU, we would be timing page faults.
    if mx.default_device() == mx.cpu:
        mx.set_cache_limit((_LARGE if large else 1) << 31)
    facts = machine.describe()
    machine.show(facts)

    results = []
    report.logits_heading()
    for case in chosen:
        results.append(logits.run(case))
        report.logits_line(results[-1])
        mx.clear_cache()
    report.logits_legend()

    if json_path:
        content = {"machine": facts, "results": [asdict(figures) for figures in results]}
        json_path.write_text(json.dumps(content, indent=2) + "\n")
    return 0
