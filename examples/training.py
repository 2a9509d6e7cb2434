"""What the examples share: their common flags, the training loop and the plots."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from matplotlib.figure import Figure
from tqdm import tqdm

import mlx_losses as ml

# The two take the same arguments.
CROSS_ENTROPY: dict[str, Callable[..., mx.array]] = {
    "fused": ml.cross_entropy,
    "stock": nn.losses.cross_entropy,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number above 0, not {text}")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^64, not {text}")
    return int(text)


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            "must be a .png, .svg, .pdf or .jpg in a folder that exists"
        )
    return path


def make_parser(description: str | None, plot: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--seed", type=_seed, default=0, help="of the weights and the batches (default: 0)")
    add(
        "--plot",
        type=_picture,
        default=plot,
        metavar="FILE",
        help=f"the plot of the training (default: {plot})",
    )
    return parser


def add_loss_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loss",
        choices=CROSS_ENTROPY,
        default="fused",
        help="mlx_losses (default) or mlx.nn.losses",
    )


def train(
    name: str,
    model: nn.Module,
    loss: Callable[..., mx.array],
    batches: Iterable[tuple[mx.array, ...]],
    steps: int,
    learning_rate: float,
) -> list[float]:
    """Minimizes `loss(*batch)`, and returns its value at each step."""
    optimizer = optim.Adam(optim.cosine_decay(learning_rate, steps), bias_correction=True)
    loss_and_grads = nn.value_and_grad(model, loss)
    history = []
    progress = tqdm(batches, name, total=steps, unit="step")
    for batch in progress:
        value, grads = loss_and_grads(*batch)
        optimizer.update(model, grads)
        mx.eval(value, model.parameters(), optimizer.state)
        history.append(float(value))
        progress.set_postfix(loss=f"{history[-1]:.3f}", refresh=False)
    return history


def save_curves(path: Path, curves: dict[str, list[float]], levels: dict[str, float]) -> None:
    """Plots each curve by step, and each level as a dashed line."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(curve, linewidth=0.7, label=name)
    for color, (name, level) in enumerate(levels.items(), len(curves)):
        axes.axhline(level, linestyle="--", color=f"C{color}", label=name)
    axes.set(xlabel="step", ylabel="loss (nats)", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"Saved the loss curve as {path}")


def save_panels(path: Path, panels: dict[str, dict[int, float]]) -> None:
    """Plots each quantity by step, side by side."""
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for place, (name, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, xlabel="step", ylabel=name)
        axes.plot(list(points), list(points.values()), marker=".")
        axes.locator_params("x", integer=True)
    figure.savefig(path, dpi=120)
    print(f"Saved the plot as {path}")
