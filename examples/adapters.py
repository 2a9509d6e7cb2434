"""What the DPO and GRPO examples share: an mlx-lm model with LoRA adapters, and its batches."""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx
import training
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}
LAYERS = 8

Item = TypeVar("Item")
# The tokens of a prompt, and those of an answer to it.
Exchange = tuple[list[int], list[int]]


def _folder(text: str) -> Path:
    if not (path := Path(text)).is_dir() and (path.exists() or not path.parent.is_dir()):
        raise argparse.ArgumentTypeError("must be a folder, or a new name in a folder that exists")
    return path


def make_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = training.make_parser(description, f"{name}.png")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a repo")
    add("--steps", type=training.positive, default=20, help="(default: 20)")
    add("--learning-rate", type=training.above_zero, default=1e-4, help="(default: 1e-4)")
    add(
        "--adapter-path",
        type=_folder,
        default=f"{name}_adapters",
        metavar="DIR",
        help=f"where the adapters go (default: {name}_adapters)",
    )
    return parser


def load_with_adapters(name: str) -> tuple[Any, Any]:
    """Loads a model and its tokenizer. Until they are trained, the adapters change nothing."""
    try:
        model, tokenizer, *_ = load(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"--model {name} cannot be loaded: {error}".splitlines()[0]) from None
    if mx.default_device() == mx.cpu:  # Its half-precision matmuls are tens of times slower.
        model.set_dtype(mx.float32)
    model.freeze()
    linear_to_lora_layers(model, min(LAYERS, len(model.layers)), LORA)
    mx.eval(model.parameters())
    return model, tokenizer


def save(model: Any, folder: Path) -> None:
    """Saves the adapters as `mlx_lm lora` does."""
    folder.mkdir(exist_ok=True)
    layers = min(LAYERS, len(model.layers))
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": LORA}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    print(f"Saved the adapters in {folder}")


def hold_out(items: Sequence[Item], share: float, draw: random.Random) -> tuple[list[Item], ...]:
    """Shuffles the items, and returns those to train on and those to test on."""
    shuffled, count = draw.sample(items, len(items)), max(round(share * len(items)), 1)
    return shuffled[count:], shuffled[:count]


def prompt_tokens(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.has_chat_template:
        return list(tokenizer.encode(prompt))
    message = {"role": "user", "content": prompt}
    return list(tokenizer.apply_chat_template([message], add_generation_prompt=True))


def pad(exchanges: Sequence[Exchange]) -> tuple[mx.array, mx.array]:
    """Makes a batch of tokens, and the mask that marks its answers."""
    length = max(len(prompt) + len(answer) for prompt, answer in exchanges)
    tokens, mask = [], []
    for prompt, answer in exchanges:
        padding = length - len(prompt) - len(answer)
        tokens.append(prompt + answer + [0] * padding)
        mask.append([False] * len(prompt) + [True] * len(answer) + [False] * padding)
    return mx.array(tokens), mx.array(mask)
