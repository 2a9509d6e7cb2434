"""The figures of `kld` as text, as JSON and as a plot."""

import json
import math
import sys
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from ..._arguments.call import Call
from ..tables import aligned
from .text import Windows

Result: TypeAlias = dict[str, Any]

_SHOWN_OF_KL = "min", "p1", "p10", "median", "p90", "p95", "p99", "p99.9", "max"
_SHOWN_OF_CHANGE = "min", "p1", "p5", "p25", "median", "p75", "p95", "p99", "max"


def heading(reference: str, windows: Windows) -> str:
    count, context = windows.tokens.shape
    errors = (
        "Each +- is a standard error over the windows." if count > 1 else "Errors need two windows."
    )
    start = "No start token is used."
    if windows.start_token is not None:
        start = f"Each window begins with the start token {windows.decode(windows.start_token)!a}."
    return (
        f"Reference: {reference}\n{count} windows of {context} tokens, of which "
        f"{count * (context - 1 - windows.start):,} count. {errors}\n{start}"
    )


def _with_error(value: float, error: float, form: str) -> str:
    return f"{value:{form}}" + ("" if math.isnan(error) else f" +- {error:{form.lstrip('+')}}")


def describe(result: Result) -> str:
    kl, change = result["kl"], result["probability_change"]

    def figure(name: str, form: str) -> str:
        return _with_error(result[name], result[f"{name}_error"], form)

    def percentiles(values: dict[str, float], names: tuple[str, ...], form: str) -> str:
        return aligned([names, [f"{values[name]:{form}}" for name in names]], left=0, indent=4)

    means = [
        ("Perplexity", figure("perplexity", ".4f")),
        ("Reference perplexity", figure("reference_perplexity", ".4f")),
        ("Ratio", figure("perplexity_ratio", ".4f")),
        ("Same top token", figure("same_top", ".2%")),
        ("KL divergence, nats", _with_error(kl["mean"], kl["error"], ".6f")),
    ]
    lines = [
        f"\n{result['model']} ({result['bytes'] / 1e6:,.1f} MB)",
        aligned(means, left=2, indent=2),
        percentiles(kl, _SHOWN_OF_KL, ".6f"),
        "  Change in the right token's probability  "
        f"{_with_error(change['mean'], change['error'], '+.3%')}, RMS {change['rms']:.3%}",
        percentiles(change, _SHOWN_OF_CHANGE, "+.2%"),
        "  Worst tokens, by KL",
        *(
            f"    {w['kl']:.4f}  {w['before']!r} then {w['token']!r}; the reference expects "
            f"{w['reference_prediction']!r}, the model {w['prediction']!r}"
            for w in result["worst"]
        ),
    ]
    # A terminal may not know every character of the text.
    encoding = sys.stdout.encoding or "ascii"
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def table(results: list[Result]) -> str:
    rows = [("model", "MB", "perplexity", "mean KL", "p99 KL", "same top")]
    for r in results:
        size, perplexity = f"{r['bytes'] / 1e6:,.1f}", f"{r['perplexity']:.4f}"
        mean, p99 = (f"{r['kl'][name]:.6f}" for name in ("mean", "p99"))
        rows.append((r["model"], size, perplexity, mean, p99, f"{r['same_top']:.2%}"))
    return "\n" + aligned(rows)


def as_json(results: list[Result]) -> str:
    """Formats the results, with null for what is not finite, since JSON has no such numbers."""
    finite = json.loads(json.dumps(results), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2) + "\n"


def is_report(path: Path) -> bool:
    """Says whether a file holds the JSON of an earlier run."""
    try:
        with path.open("rb") as file:
            return file.read(100).split()[:3] == [b"[", b"{", b'"model":']
    except OSError:
        return False


def check_can_plot(call: Call, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise call.error("--plot needs matplotlib. Run: pip install matplotlib") from None
    if path.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        raise call.error(f"--plot needs a picture's name, such as kl.png or kl.svg, not {path}.")


def plot(results: list[Result], file: BinaryIO, suffix: str) -> None:
    """Plots each model's mean KL against its size."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        point = result["bytes"] / 1e6, result["kl"]["mean"]
        axes.errorbar(*point, result["kl"]["error"], fmt="o", color="C0", capsize=3)
        label = Path(result["model"]).name
        axes.annotate(label, point, (7, 4), textcoords="offset points", parse_math=False)
    if all(result["kl"]["mean"] > 0 for result in results):
        axes.set_yscale("log")
    axes.margins(0.25, 0.12)
    axes.grid(alpha=0.3)
    axes.set(xlabel="size of the weights, MB", ylabel="mean KL divergence, nats")
    axes.set_title(f"Distance from {Path(results[0]['reference']).name}", parse_math=False)
    figure.savefig(file, format=suffix[1:].lower())
