"""The plot of `kld`: each model's mean KL against its size."""

from pathlib import Path
from typing import BinaryIO

from ..._arguments.call import Call
from ..._lm.package import import_extra
from .statistics import Result

_MARKERS = "os^vD<>"


def check(call: Call, path: Path) -> None:
    figure = import_extra(call, "matplotlib.figure").Figure()
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise call.error(f"--plot needs a picture's name, such as kl.png or kl.svg, not {path}.")


def draw(results: list[Result], file: BinaryIO, suffix: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    kinds = list(dict.fromkeys(result["kv_bits"] for result in results))
    for kv_bits, marker in zip(kinds, _MARKERS, strict=False):
        same = [result for result in results if result["kv_bits"] == kv_bits]
        axes.errorbar(
            [result["bytes"] / 1e6 for result in same],
            [result["kl"]["mean"] for result in same],
            [result["kl"]["error"] for result in same],
            fmt=marker,
            fillstyle="none" if kv_bits else "full",  # A good cache's point lies on the model's.
            markersize=9 if kv_bits else 5,
            capsize=3,
            label=f"{kv_bits}-bit KV cache" if kv_bits else "full KV cache",
        )
    for result in results:
        if not result["kv_bits"]:
            label = f"{result['bits']}-bit" if result["bits"] else Path(result["model"]).name
            point = result["bytes"] / 1e6, result["kl"]["mean"]
            axes.annotate(label, point, (8, 4), textcoords="offset points", parse_math=False)
    if len(kinds) > 1:
        axes.legend()
    if all(result["kl"]["mean"] > 0 for result in results):
        axes.set_yscale("log")
    axes.margins(0.25, 0.12)
    axes.grid(alpha=0.3)
    axes.set(xlabel="size of the weights, MB", ylabel="mean KL divergence, nats")
    axes.set_title(f"Distance from {Path(results[0]['reference']).name}", parse_math=False)
    figure.savefig(file, format=suffix[1:].lower())
