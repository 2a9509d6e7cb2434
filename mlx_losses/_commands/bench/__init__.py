"""`bench`: time and peak memory of every loss, beside its floor and its rivals."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from ..._files.writing import replace_file
from .. import machine
from . import cases, distillation, functions, linear, logits, report

# Takes most cases to 2 GB of logits, where a fast GPU's launch time no longer shows.
_LARGE = 16

_Figures = TypeVar("_Figures")


def main(json_path: Path | None, only: Sequence[str] = ("",), large: bool = False) -> int:
    factor, all_linear = (_LARGE, linear.LARGE_CASES) if large else (1, linear.CASES)

    def is_picked(name: str, shape: tuple[int, ...]) -> bool:
        return any(text in report.title(name, shape) for text in only)

    enlarged = [replace(c, shape=(c.shape[0] * factor, c.shape[1])) for c in cases.CASES]
    on_logits = [case for case in enlarged if is_picked(case.name, case.shape)]
    on_hidden = [case for case in all_linear if is_picked(case.name, case.shape)]
    of_two = [case for case in distillation.CASES if is_picked(case.name, case.shape)]
    unchanged = [case for case in functions.CASES if is_picked(case.name, case.shape)]
    if not (on_logits or on_hidden or of_two or unchanged):
        names = [c.name for c in cases.CASES] + [c.name for c in all_linear]
        names += [c.name for c in (*distillation.CASES, *functions.CASES)]
        listed = "; ".join(dict.fromkeys(names))
        wanted = " or ".join(map(repr, only))
        raise SystemExit(f"[bench] No case has {wanted} in its name or shape. The names: {listed}.")
    # With MLX's small default cache on the CPU, we would be timing page faults.
    if mx.default_device() == mx.cpu:
        mx.set_cache_limit(factor << 31)
    facts = machine.describe()
    machine.show(facts)

    content: dict[str, Any] = {
        "machine": facts,
        "results": _run_all(on_logits, logits.run, report.logits_table, report.logits_legend),
        "linear": _run_all(on_hidden, linear.run, report.linear_table, report.linear_legend),
        "distillation": _run_all(
            of_two, distillation.run, report.linear_table, report.distillation_legend
        ),
        "functions": _run_all(
            unchanged, distillation.run, report.linear_table, report.distillation_legend
        ),
    }
    report.summary(facts, content["results"], content["linear"])
    if json_path:
        text = json.dumps(content, indent=2, default=asdict) + "\n"
        replace_file(json_path, lambda file: file.write(text.encode()))
    return 0


def _run_all(
    chosen: list[Any],
    run: Callable[[Any], _Figures],
    show: Callable[[_Figures], None],
    legend: Callable[[], None],
) -> list[_Figures]:
    results = []
    for case in chosen:
        results.append(run(case))
        show(results[-1])
        mx.clear_cache()
    if results:
        legend()
    return results
