"""Fine-tune a model twice, with mlx-lm's loss and with ours. Compare loss, time and memory."""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load

from mlx_losses import lm


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def on_train_loss_report(self, report: dict[str, Any]) -> None:
        self.losses.append(report["train_loss"])
        self.seconds.append(1 / report["iterations_per_second"])


def fine_tune(arguments: argparse.Namespace, fused: bool) -> Run:
    """Fine-tunes with the defaults of `mlx_lm.lora`, in float32, on Python's help topics."""
    loaded: Any = load(arguments.model)
    model, tokenizer = loaded
    model.set_dtype(mx.float32)
    model.freeze()
    mx.random.seed(0)
    np.random.seed(0)
    linear_to_lora_layers(model, min(16, len(model.layers)), {"rank": 8, "dropout": 0, "scale": 20})
    mx.eval(model.parameters())

    length = arguments.tokens // arguments.batch_size + 1
    tokens = tokenizer.encode("\n".join(topics.values()))
    rows = [(tokens[i : i + length], 0) for i in range(0, len(tokens) - length, length)]
    loss: Any = lm.make_loss(model, train_on_pad=True) if fused else trainer.default_loss

    run: Any = Run()
    mx.synchronize()
    mx.reset_peak_memory()
    weights = mx.get_active_memory()
    with tempfile.TemporaryDirectory() as folder:
        settings = trainer.TrainingArgs(
            batch_size=arguments.batch_size,
            iters=arguments.steps,
            steps_per_report=1,
            max_seq_length=length,
            adapter_file=f"{folder}/adapters.safetensors",
            # It changes the layers' class, so the first run's choice holds for both.
            grad_checkpoint=arguments.grad_checkpoint and not fused,
        )
        trainer.train(
            model, optim.Adam(1e-5), rows, args=settings, loss=loss, training_callback=run
        )
    return Run(run.losses, run.seconds, mx.get_peak_memory() - weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a repo")
    add("--tokens", type=int, default=256, help="in each step (default: 256)")
    add("--batch-size", type=int, default=4, help="rows that they make (default: 4)")
    add("--steps", type=int, default=20, help="(default: 20)")
    add("--grad-checkpoint", action="store_true", help="recompute each layer for its gradient")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not 1 <= arguments.batch_size <= arguments.tokens:
        parser.error("it takes at least 2 steps, and a token in each row")

    stock, ours = (fine_tune(arguments, fused) for fused in (False, True))
    for name, run in (("mlx-lm", stock), ("mlx_losses", ours)):
        print(
            f"{name}: loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}, "
            f"{statistics.median(run.seconds[1:]):.2f} s a step after the first, "
            f"{run.peak_bytes / 2**20:.0f} MiB beyond the weights"
        )
    gap = max(abs(a - b) for a, b in zip(stock.losses, ours.losses, strict=True))
    print(f"The losses differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
