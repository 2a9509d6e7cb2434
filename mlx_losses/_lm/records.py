"""Finds a command's data: JSON lines, a list in JSON, or a Hugging Face data set."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .._arguments.call import Call
from .._files.reading import read_lines, read_pieces
from .package import import_extra

SPLITS = ("train", "valid", "test")
# A folder without our own files goes to `datasets` if it has one of these.
_OTHER_SUFFIXES = (".jsonl", ".json", ".parquet", ".arrow", ".csv")


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str  # For messages: a file and a line, or a data set and a row.
    names: Mapping[str, Any]  # Settings such as `text_feature`, which rename fields.


@dataclass
class Records:
    """The records of one split. A data set's rows are read only when they are asked for."""

    _parts: list[tuple[Any, Any, Mapping[str, Any]]] = field(default_factory=list)

    def add(self, rows: Any, places: list[str] | str, names: Mapping[str, Any]) -> None:
        self._parts.append((rows, places, names))

    def __len__(self) -> int:
        return sum(len(rows) for rows, _, _ in self._parts)

    def __getitem__(self, index: int) -> Record:
        for rows, places, names in self._parts:
            if index < len(rows):
                place = f"{places}, row {index}" if isinstance(places, str) else places[index]
                return Record(rows[index], place, names)
            index -= len(rows)
        raise IndexError(index)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Data:
    """What `flag` names. `settings` may hold mlx-lm's `hf_dataset`, and the names of fields."""

    call: Call
    flag: str
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return "hf_dataset" if self.settings.get("hf_dataset") else f"{self.flag} {self.name}"

    @property
    def files(self) -> list[Path]:
        path = Path(self.name)
        return [path / f"{split}.jsonl" for split in SPLITS] if path.is_dir() else [path]

    def read(self, wanted: list[str]) -> dict[str, Records]:
        """Reads these splits. The first must have records, and is the one that a lone file has."""
        splits = self._read(wanted, needs_first=True)
        if not splits[wanted[0]]:
            raise self.call.error(f"{self} has no records in a split named {wanted[0]!r}.")
        return splits

    def read_one(self, choices: list[str]) -> tuple[str | None, Records]:
        """Reads the first of these splits that has records. That of a lone file has no name."""
        for split in choices:
            if records := self._read([split], needs_first=split == choices[-1])[split]:
                path = Path(self.name)
                return None if path.exists() and not path.is_dir() else split, records
        raise self.call.error(f"{self} has no records in a split named any of {choices}.")

    def _read(self, wanted: list[str], needs_first: bool) -> dict[str, Records]:
        splits, path = {split: Records() for split in wanted}, Path(self.name)
        if listed := self.settings.get("hf_dataset"):
            for entry in listed if isinstance(listed, list) else [listed]:
                self._add_listed(splits, entry)
        elif path.is_dir() and any(file.exists() for file in self.files):
            for split, records in splits.items():
                is_needed = needs_first and split == wanted[0]
                if (file := path / f"{split}.jsonl").exists() or is_needed:
                    self._add_file(records, file, may_be_empty=not is_needed)
        elif path.is_dir() and not any(p.suffix in _OTHER_SUFFIXES for p in path.rglob("*")):
            if needs_first:
                raise self.call.error(f"{self} has no {wanted[0]}.jsonl.")
        elif not path.is_dir() and (path.exists() or _is_a_path(self.name)):
            self._add_file(splits[wanted[0]], path, may_be_empty=False)
        else:
            self._add_data_set(splits)
        return splits

    def _add_file(self, records: Records, path: Path, may_be_empty: bool) -> None:
        if path.suffix.lower() == ".json" and self._starts_a_list(path):
            rows = self._parse_list(path)
            places = [f"{path}, record {number}" for number in range(1, len(rows) + 1)]
        else:
            rows, places = [], []
            for place, line in read_lines(self.call, path):
                rows.append(self._parse(place, line))
                places.append(place)
        if not rows and not may_be_empty:
            raise self.call.error(f"{path} is empty.")
        records.add(rows, places, self.settings)

    def _starts_a_list(self, path: Path) -> bool:
        pieces = filter(None, map(str.strip, read_pieces(self.call, path)))
        return next(pieces, "").startswith("[")

    def _parse_list(self, path: Path) -> list[dict[str, Any]]:
        with self.call.explaining(f"{path} is no list in JSON"):
            rows: list[dict[str, Any]] = json.loads("".join(read_pieces(self.call, path)))
        if odd := [n for n, row in enumerate(rows, 1) if not isinstance(row, dict)]:
            raise self.call.error(f"{path}, record {odd[0]}: each must be one JSON object.")
        return rows

    def _parse(self, place: str, line: str) -> dict[str, Any]:
        try:
            fields = json.loads(line)
            json.dumps(fields, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            cause = f"this is no JSON object on one line ({error.msg} at column {error.colno})"
        except UnicodeError:
            cause = "a string holds half of a Unicode surrogate pair"
        except (ValueError, RecursionError):
            cause = "this JSON is nested too deeply, or holds too long a number"
        else:
            if isinstance(fields, dict):
                return fields
            cause = f"each line must be one JSON object, not a {type(fields).__name__}"
        raise self.call.error(f"{place}: {cause}.")

    @cached_property
    def _data_set(self) -> Any:
        datasets = import_extra(self.call, "datasets")
        problem = "is no file, no folder of data, and no Hugging Face data set that can be reached"
        with self.call.explaining(f"{self} {problem}"):
            return datasets.load_dataset(self.name)

    def _add_data_set(self, splits: dict[str, Records]) -> None:
        found = self._data_set
        for split in splits.keys() & found.keys():
            splits[split].add(found[split], f"{self.name}, split {split}", self.settings)

    def _add_listed(self, splits: dict[str, Records], entry: Any) -> None:
        """Adds an entry of `hf_dataset`, with mlx-lm's defaults for its splits."""
        if not (isinstance(entry, dict) and "path" in entry):
            raise self.call.error(f"Each entry of hf_dataset needs a path, unlike {entry!r}.")
        datasets = import_extra(self.call, "datasets")
        usual = {"train": "train[:80%]", "valid": "train[-10%:]"}
        for split, records in splits.items():
            if (part := entry.get(f"{split}_split", usual.get(split))) is None:
                raise self.call.error(f"The hf_dataset {entry['path']} needs a {split}_split.")
            with self.call.explaining(f"The hf_dataset {entry['path']} cannot be read"):
                rows = datasets.load_dataset(entry["path"], split=part, **entry.get("config", {}))
            records.add(rows, f"{entry['path']}, split {part}", entry)


def _is_a_path(name: str) -> bool:
    """Says whether a name that does not exist was meant as a path, and not as a data set."""
    path = Path(name)
    is_local = name.startswith((".", "/", "~")) or len(path.parts) > 2
    return is_local or path.suffix in (*_OTHER_SUFFIXES, ".txt")
