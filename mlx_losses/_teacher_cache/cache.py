"""Looks hidden states up by their tokens, and has the teacher compute those that are missing."""

import gc
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np

from .._arguments.call import Call
from .._lm.checkpoint import Checkpoint
from .._lm.package import progress
from .._lm.vocabulary import Vocabulary
from .folder import HEAD, VOCABULARY, Folder, Manifest
from .head import StoredHead, hidden_states

# A shard ends at this size, or at this share of the passages so far, which is all that a kill can
# lose. The number of files then grows only with the logarithm of a small cache's size.
_MOST_SHARD_BYTES = 64 << 20
_MOST_SHARD_SHARE = 1 / 32


@dataclass(frozen=True)
class Passage:
    """Tokens for the teacher to read. Their hidden states are wanted from position `start` on."""

    tokens: bytes  # As int32.
    start: int

    @staticmethod
    def of(tokens: Any, start: int = 0) -> "Passage":
        return Passage(np.asarray(tokens, np.int32).tobytes(), start)

    @property
    def length(self) -> int:
        return len(self.tokens) // 4


@dataclass(frozen=True)
class _Place:
    shard: str
    number: str
    start: int


class TeacherCache:
    """A cache in `path`, which need not exist yet. `teacher` fills it, and must be its model."""

    def __init__(self, call: Call, path: Path, teacher: Checkpoint | None, flag: str) -> None:
        self._call, self._folder = call, Folder(call, path)
        self._teacher, self._flag = teacher, flag
        self._places: dict[bytes, _Place] = {}
        self._manifest = self._read()
        if self._manifest is None and teacher is None:
            raise call.error(f"The cache {path} is empty. Pass {flag} to fill it.")

    @property
    def model(self) -> str:
        """The teacher's name."""
        return self._teacher.name if self._teacher else cast(Manifest, self._manifest).model

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self._teacher:
            return self._teacher.vocabulary
        ids = json.loads((self._folder.path / VOCABULARY).read_bytes())
        return Vocabulary(f"the cache {self._folder.path} of {self.model}", ids)

    @cached_property
    def head(self) -> StoredHead:
        content: Any = mx.load(self._folder.path / HEAD, return_metadata=True)
        mx.eval(content[0])
        return StoredHead.from_file(*content)

    def hidden(self, passage: Passage) -> mx.array:
        """Reads the states of a passage that the cache holds."""
        if self._missing([passage]):
            raise self._call.error("The data gave other tokens than when the cache was filled.")
        place = self._places[passage.tokens]
        return self._open(place.shard)[f"hidden.{place.number}"][passage.start - place.start :]

    def hidden_of_batch(
        self, inputs: mx.array, starts: Iterable[int], ends: Iterable[int]
    ) -> mx.array:
        """Reads each row's states from its start to its end, and fills the rest with zeros."""
        rows, (_, width) = [], inputs.shape
        for tokens, start, end in zip(np.array(inputs), starts, ends, strict=True):
            passage = Passage.of(tokens[:end], start)
            if start < passage.length:
                rows.append(mx.pad(self.hidden(passage), [(start, width - passage.length), (0, 0)]))
            else:
                rows.append(self.blank((width,)))
        return mx.stack(rows)

    def blank(self, shape: tuple[int, ...]) -> mx.array:
        """Returns zeros in the place of the hidden states of tokens of this shape."""
        tokens, place = next(iter(self._places.items()))
        example = self.hidden(Passage(tokens, place.start))
        return mx.zeros((*shape, example.shape[-1]), example.dtype)

    def fill(self, passages: Sequence[Passage]) -> None:
        """Loads the teacher if any passage is missing, adds those, and frees it again."""
        if not any(passage.start < passage.length for passage in passages):
            raise self._call.error("No token of the data counts, so there is nothing to cache.")
        if not (missing := self._missing(passages)):
            return
        if self._teacher is None:
            raise self._call.error(
                f"The cache {self._folder.path} lacks {len(missing)} of the {len(passages)} "
                f"passages that this run needs. Pass {self._flag} {self.model} to fill it."
            )
        try:
            with self._folder.locked():
                self._manifest = self._read()  # Another process may have filled it meanwhile.
                if missing := self._missing(missing):
                    self._add(self._teacher, missing)
        except OSError as error:
            raise self._call.error(
                f"The cache {self._folder.path} cannot be written: {error}"
            ) from None
        gc.collect()
        mx.clear_cache()

    def _missing(self, passages: Sequence[Passage]) -> list[Passage]:
        def is_held(passage: Passage) -> bool:
            place = self._places.get(passage.tokens)
            return place is not None and place.start <= passage.start

        return [p for p in dict.fromkeys(passages) if p.start < p.length and not is_held(p)]

    def _read(self) -> Manifest | None:
        if (manifest := self._folder.read_manifest()) is None:
            return None
        if self._teacher:
            self._check_teacher(manifest, self._teacher)
        for shard in manifest.shards:
            self._index(shard)
        return manifest

    def _check_teacher(self, manifest: Manifest, teacher: Checkpoint) -> None:
        if manifest.model_fingerprint != teacher.fingerprint:
            differs = "other weights or another config"
        elif manifest.tokenizer_fingerprint != _fingerprint(teacher.vocabulary):
            differs = "another tokenizer"
        else:
            return
        raise self._call.error(
            f"The cache {self._folder.path} was made from {manifest.model}, and {teacher} has "
            f"{differs}. Choose another folder, or delete this one."
        )

    def _index(self, shard: str) -> None:
        arrays = self._open(shard)
        for number in (name.removeprefix("tokens.") for name in arrays if "tokens." in name):
            tokens = Passage.of(arrays[f"tokens.{number}"])
            start = tokens.length - len(arrays[f"hidden.{number}"])
            if self._missing([Passage(tokens.tokens, start)]):
                self._places[tokens.tokens] = _Place(shard, number, start)

    def _open(self, shard: str) -> dict[str, mx.array]:
        """Opens a shard. MLX reads only the arrays that are evaluated."""
        return cast(dict[str, mx.array], mx.load(self._folder.path / shard))

    def _add(self, teacher: Checkpoint, passages: list[Passage]) -> None:
        model = teacher.load()
        manifest = self._manifest = self._manifest or self._start(teacher, model)
        shard: dict[str, mx.array] = {}
        for done, passage in enumerate(progress(passages, f"Caching {teacher.name}"), 1):
            tokens = mx.array(np.frombuffer(passage.tokens, np.int32))
            hidden = hidden_states(self._call, str(teacher), model, tokens)[passage.start :]
            mx.eval(hidden := mx.contiguous(hidden))
            number = len(shard) // 2
            shard |= {f"tokens.{number}": tokens, f"hidden.{number}": hidden}
            manifest.tokens += len(hidden)
            is_large = sum(array.nbytes for array in shard.values()) >= _MOST_SHARD_BYTES
            if (
                is_large
                or number + 1 >= _MOST_SHARD_SHARE * len(self._places)
                or done == len(passages)
            ):
                self._add_shard(manifest, shard)
                shard = {}

    def _start(self, teacher: Checkpoint, model: Any) -> Manifest:
        head = StoredHead.of_model(self._call, str(teacher), model)
        manifest = Manifest(teacher.name, teacher.fingerprint, _fingerprint(teacher.vocabulary))
        self._folder.commit(manifest)  # Without files, it only claims the folder.
        self._folder.add(manifest, VOCABULARY, lambda f: f.write(_as_json(teacher.vocabulary)))
        self._folder.add(
            manifest, HEAD, lambda f: mx.save_safetensors(f, head.arrays, head.metadata())
        )
        self._folder.commit(manifest)
        return manifest

    def _add_shard(self, manifest: Manifest, arrays: dict[str, mx.array]) -> None:
        name = f"states-{len(manifest.shards):05}.safetensors"
        self._folder.add(manifest, name, lambda file: mx.save_safetensors(file, arrays))
        self._folder.commit(manifest)
        self._index(name)


def _as_json(vocabulary: Vocabulary) -> bytes:
    return json.dumps(vocabulary.ids, sort_keys=True, separators=(",", ":")).encode()


def _fingerprint(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(_as_json(vocabulary)).hexdigest()
