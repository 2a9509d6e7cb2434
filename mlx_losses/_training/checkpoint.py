"""What a run needs to go on after it was stopped.

docs/training.md describes the format. Every later release must open what this one writes.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from .._arguments.call import Call

FORMAT, VERSION = "mlx-losses checkpoint", 1
# Some loaders take every *.safetensors in a model's folder for weights.
NAME = "training.checkpoint"


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0  # Trained on so far.
    # Since the last report: each figure's weighted sum, the sum of the weights, and the tokens.
    sums: dict[str, float] = field(default_factory=dict)
    weight: float = 0.0
    unreported_tokens: int = 0
    metrics: list[str] = field(default_factory=list)  # The lines of metrics.jsonl.
    validated_step: int | None = None
    best_loss: float | None = None
    best_step: int = 0
    random_key: int = 0  # MLX's global one.


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    identity: dict[str, Any]  # What a run that goes on from here must have in common with it.
    notes: dict[str, Any]  # What it takes over, such as the date in a chat template.
    progress: Progress
    arrays: dict[str, mx.array]

    @staticmethod
    def read(call: Call, folder: Path) -> "Checkpoint | None":
        """Reads a folder's checkpoint, if it has one. MLX reads an array only when it is used."""
        if not (path := folder / NAME).exists():
            return None
        with call.explaining(f"The checkpoint {path} is damaged"):
            content: Any = mx.load(path, "safetensors", return_metadata=True)
            arrays, metadata = content
            if (found := (metadata["format"], metadata["version"])) != (FORMAT, str(VERSION)):
                raise call.error(
                    f"The checkpoint {path} has format version {found[1]}, and this release reads "
                    f"only version {VERSION}. Upgrade mlx-losses."
                )
            run = json.loads(metadata["run"])
            progress = Progress(**run["progress"])
            return Checkpoint(run["settings"], run["identity"], run["notes"], progress, arrays)

    def write(self, folder: Path) -> None:
        run = {"settings": self.settings, "identity": self.identity, "notes": self.notes}
        text = json.dumps(run | {"progress": asdict(self.progress)})
        metadata = {"format": FORMAT, "version": str(VERSION), "run": text}
        with (folder / NAME).open("wb") as file:
            mx.save_safetensors(file, self.arrays, metadata)

    def restored(self, name: str, like: Any) -> Any:
        """Returns the tree that was stored under `name`, which has the structure of `like`."""
        return tree_map_with_path(lambda path, _: self.arrays[path], {name: like})[name]
