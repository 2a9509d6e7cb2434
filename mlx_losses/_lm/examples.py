"""Turns records into tokens, as mlx-lm's data sets do."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from .. import _ranks
from .._accuracy import Array
from .._arguments.call import Call
from .model_folder import ModelFolder
from .package import import_mlx_lm
from .records import Record

Messages: TypeAlias = list[dict[str, Any]]

_FIELDS = {"prompt": "prompt", "completion": "completion", "chat": "messages", "text": "text"}
# How a chat template asks for the date, with the format as its second group.
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Example:
    tokens: Array  # In int32, and no longer than the limit.
    offset: int = 0  # Of the first token to learn.
    was_cut: bool = False

    @staticmethod
    def of(tokens: Any, offset: int, longest: int) -> "Example":
        return Example(np.array(tokens[:longest], np.int32), offset, len(tokens) > longest)

    def count(self, padding: int = 0) -> int:
        """Counts the tokens to learn, with this many of padding. The first is never predicted."""
        return max(len(self.tokens) + padding - max(self.offset, 1), 0)


def learnable(
    call: Call, split: str, examples: list[Example], longest: int, may_be_none: bool = False
) -> list[Example]:
    """Returns those of a split's examples that have a token to learn, and says what it has lost."""
    useful = [example for example in examples if example.count()]
    summary = (
        f"{len(examples)} records, {sum(example.was_cut for example in examples)} cut to "
        f"--max-seq-length {longest}, {len(examples) - len(useful)} with no token to learn"
    )
    if not (useful or may_be_none):
        raise call.error(f"No record of the {split} set has a token to learn: {summary}.")
    _ranks.say(f"{split.capitalize()} set: {summary}.")
    return useful


def fingerprint(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(f"{len(example.tokens)} {example.offset} ".encode())
        digest.update(example.tokens.tobytes())
    return digest.hexdigest()


class _DatedTokenizer:
    """A tokenizer whose chat template, if it prints the date, always prints the same one."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._date = tokenizer, datetime.fromisoformat(date)
        self._prints_date = "strftime_now" in str(tokenizer.chat_template)

    def apply_chat_template(self, *arguments: Any, **keywords: Any) -> Any:
        if self._prints_date:
            source = self._tokenizer.get_chat_template(tools=keywords.get("tools"))
            keywords["chat_template"] = _DATE.sub(lambda m: repr(self._date.strftime(m[2])), source)
        return self._tokenizer.apply_chat_template(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def now() -> str:
    return datetime.now().isoformat(timespec="seconds")


class Templater:
    """Tokenizes records for one model, as of `date`, and cuts them to `longest` tokens."""

    def __init__(self, call: Call, model: ModelFolder, date: str, longest: int) -> None:
        self.call, self.tokenizer = call, _DatedTokenizer(model.tokenizer, date)
        self._model, self.longest = model, longest
        self._create = import_mlx_lm(call, "tuner.datasets").create_dataset

    def example(self, record: Record, masks_prompt: bool = False) -> Example:
        """Tokenizes a text, a chat, or a prompt with its completion."""
        keys, fields = _keys_and_fields(record)
        if chat := self.chat_in(record):
            fields[keys["chat"]] = chat
        else:
            if keys["text"] not in fields:
                wanted = "{text!r}, {chat!r}, or {prompt!r} and {completion!r}".format(**keys)
                raise self.error(record, f"a record needs {wanted}, and this has {list(fields)}")
            if masks_prompt:
                raise self.error(record, "--mask-prompt needs a prompt, and this is plain text")
            if not self.text(record, keys["text"]).strip():
                return self.cut(record, [], 0)
        names = {f"{kind}_feature": key for kind, key in keys.items()}
        config = SimpleNamespace(mask_prompt=masks_prompt, **names)
        with self.call.explaining(f"{record.place}: this record cannot be tokenized"):
            tokens, offset = self._create([fields], self.tokenizer, config).process(fields)
        return self.cut(record, tokens, offset)

    def chat_in(self, record: Record) -> Messages | None:
        """Returns a record's messages, or its prompt and completion as two."""
        keys, fields = _keys_and_fields(record)
        if keys["prompt"] in fields and keys["completion"] in fields:
            parts = {"user": keys["prompt"], "assistant": keys["completion"]}
            chat = [{"role": role, "content": self.text(record, k)} for role, k in parts.items()]
            self.need_template(record)
            return chat
        return self.messages(record, keys["chat"]) if keys["chat"] in fields else None

    def chat(self, record: Record, messages: Messages, asks: bool = False) -> list[int]:
        """Tokenizes messages with the record's tools. If it `asks`, an answer is to follow."""
        apply, tools = self.tokenizer.apply_chat_template, record.fields.get("tools")
        with self.call.explaining(f"{record.place}: this record cannot be tokenized"):
            return list(apply(messages, tools=tools, add_generation_prompt=asks))

    def cut(self, record: Record, tokens: Any, offset: int) -> Example:
        example = Example.of(tokens, offset, self.longest)
        if (largest := int(example.tokens.max(initial=0))) >= self._model.classes:
            raise self.error(
                record,
                f"the token {self.tokenizer.decode([largest])!r} has id {largest}, and "
                f"{self._model} has only {self._model.classes} classes",
            )
        return example

    def text(self, record: Record, key: str) -> str:
        if not isinstance(value := record.fields.get(key), str):
            raise self.error(record, f"{key!r} must be a string, not {value!r:.40}")
        return value

    def messages(self, record: Record, key: str) -> Messages:
        if not (isinstance(value := record.fields.get(key), list) and value):
            raise self.error(record, f"{key!r} must be a list of messages, not {value!r:.40}")
        for message in value:
            if not _is_message(message):
                raise self.error(
                    record, f"a message needs a role and a content, unlike {message!r:.60}"
                )
        self.need_template(record)
        return list(map(_with_plain_text, value))

    def need_template(self, record: Record) -> None:
        if not self.tokenizer.has_chat_template:
            raise self.error(record, f"this needs a chat template, and {self._model} has none")

    def error(self, record: Record, cause: str) -> ValueError:
        return self.call.error(f"{record.place}: {cause}.")


def _keys_and_fields(record: Record) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the name of each kind of field, and the fields that the record has."""
    keys = {kind: record.names.get(f"{kind}_feature") or key for kind, key in _FIELDS.items()}
    return keys, {key: value for key, value in record.fields.items() if value is not None}


def _is_message(message: object) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    calls_a_tool = bool(message.get("tool_calls")) or message["role"] == "tool"
    return calls_a_tool or isinstance(message.get("content"), str | list)


def _with_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    """Joins a content of text parts, as a server does. Most templates would print it as a list."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    is_text = all(isinstance(text, str) for text in texts)
    return message | {"content": "".join(map(str, texts))} if is_text else message
