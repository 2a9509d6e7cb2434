"""A model on disk, which a command can inspect before it loads it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._arguments.call import Call
from .package import import_mlx_lm
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Checkpoint:
    call: Call
    flag: str  # The command's flag that named it, for messages.
    name: str  # A folder, or a Hugging Face repo.
    trust_remote_code: bool = False

    def __str__(self) -> str:
        return f"{self.flag} {self.name}"

    @cached_property
    def folder(self) -> Path:
        """Finds the model's files, and downloads them if it is a repo."""
        folder = Path(self.name)
        if not folder.exists():
            utils = import_mlx_lm(self.call, "utils")
            with self._explaining("is no folder, and no Hugging Face repo that can be reached"):
                patterns = utils.DEFAULT_ALLOW_PATTERNS
                folder = Path(utils.snapshot_download(self.name, allow_patterns=patterns))
        if not (folder / "config.json").is_file() or not _weight_files(folder):
            raise self.call.error(
                f"{self} is no model: it needs config.json and model*.safetensors."
            )
        return folder

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        with self._explaining("has a broken config.json"):
            return dict(json.loads(path.read_bytes()))

    @cached_property
    def tokenizer(self) -> Any:
        utils, folder = import_mlx_lm(self.call, "utils"), self.folder
        with self._explaining("has no tokenizer that can be loaded"):
            return utils.load_tokenizer(folder, {"trust_remote_code": self.trust_remote_code})

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(str(self), self.tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """Hashes the config and all the weights, so a copy of the model has the same one."""
        parts = [json.dumps(self.config, sort_keys=True), *map(sha256, _weight_files(self.folder))]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in _weight_files(self.folder))

    def load(self) -> Any:
        """Loads the model, in evaluation mode."""
        utils, folder = import_mlx_lm(self.call, "utils"), self.folder
        mx.clear_cache()  # Its buffers may be those of a model that has just been dropped.
        with self._explaining("cannot be loaded"):
            return utils.load_model(folder, trust_remote_code=self.trust_remote_code)[0]

    @contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        """Turns whatever mlx-lm and the libraries under it raise into one line."""
        try:
            yield
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise self.call.error(f"{self} {problem} ({cause})") from None


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
