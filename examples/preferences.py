"""The data of the DPO example: JSON lines, each with a prompt and two answers to it."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from sums import QUESTIONS

KEYS = ("prompt", "chosen", "rejected")


@dataclass(frozen=True)
class Preference:
    prompt: str
    chosen: str
    rejected: str
    place: str  # Where it comes from, for messages.


def built_in(draw: random.Random) -> list[Preference]:
    return [Preference(q.prompt, str(q.answer), q.wordy_reply(draw), q.prompt) for q in QUESTIONS]


def read(path: Path) -> list[Preference]:
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 or UTF-16 text: {error}") from None
    # `splitlines` would also cut at characters that a JSON string may hold.
    lines = enumerate(text.split("\n"), 1)
    found = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if len(found) < 2:
        raise SystemExit(f"{path} needs at least 2 records: one to train on, and one to hold out.")
    return found


def _parse(line: str, place: str) -> Preference:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise SystemExit(
            f"{place}: not a JSON object on one line ({error.msg} at column {error.colno})."
        ) from None
    if not isinstance(record, dict):
        raise SystemExit(f"{place}: must be one JSON object, not a {type(record).__name__}.")
    for key in KEYS:
        if key not in record:
            raise SystemExit(f"{place}: has no {key!r}. Its keys are {list(record)}.")
        if not isinstance(record[key], str):
            raise SystemExit(f"{place}: {key!r} must be a string, not {record[key]!r:.40}.")
        if any("\ud800" <= character <= "\udfff" for character in record[key]):
            raise SystemExit(f"{place}: {key!r} holds half of a Unicode surrogate pair.")
    return Preference(record["prompt"], record["chosen"], record["rejected"], place)
