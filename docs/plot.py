"""Draws the manual's plots from the file that `python -m mlx_losses bench --json` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

MARKERS = {
    "mlx_losses": "o",
    "stock MLX": "s",
    "mlx-lm": "+",
    "PyTorch": "^",
    "PyTorch, compiled": "v",
    "Liger": "x",
}


def speed(results: list[dict[str, Any]]) -> Figure:
    # A tiny case is all overhead, and its floor means nothing.
    cases = [f for f in results if f["stock_ms"] and f["shape"][0] * f["shape"][1] > 10**4]
    times = [{"mlx_losses": f["ms"], "stock MLX": f["stock_ms"], **f["peers_ms"]} for f in cases]
    figure = Figure(figsize=(9, 1.3 + 0.27 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, marker in MARKERS.items():
        rows = [row for row, found in enumerate(times) if name in found]
        if rows:
            ratios = [times[row][name] / cases[row]["floor_ms"] for row in rows]
            axes.scatter(ratios, rows, marker=marker, label=name, zorder=2)
    labels = [f"{f['loss']}  {f['shape'][0]} x {f['shape'][1]} {f['dtype']}" for f in cases]
    axes.set_yticks(range(len(cases)), labels, fontsize=8)
    axes.set(xscale="log", xlabel="time for loss and gradient, over the floor")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(MARKERS), frameon=False)
    return figure


def memory(results: list[dict[str, Any]]) -> Figure:
    cases = [f for f in results if f["loss"].endswith("memory")]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for way in dict.fromkeys(way for f in cases for way in f["extra_bytes"]):
        some = [f for f in cases if way in f["extra_bytes"]]
        sizes = [f["extra_bytes"][way] / 2**20 for f in some]
        axes.plot([f["shape"][0] for f in some], sizes, marker="o", label=way)
    tokens = [f["shape"][0] for f in cases]
    axes.plot(
        tokens, [f["logits_bytes"] / 2**20 for f in cases], ":", color="gray", label="the logits"
    )
    axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="MiB beyond the gradients")
    axes.set_xticks(tokens, map(str, tokens))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the benchmark's JSON")
    parser.add_argument("folder", type=Path, help="where the SVG files go")
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mlx-losses"})
    for name, figure in [("speed", speed(report["results"])), ("memory", memory(report["linear"]))]:
        figure.savefig(arguments.folder / f"{name}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
