"""Turns preference records into pairs of examples: a chosen answer, and a rejected one."""

from typing import TypeAlias

import numpy as np

from ... import _ranks
from ..._lm.chats import shared_length
from ..._lm.examples import Example, Messages, Templater
from ..._lm.records import Record, Records

Pair: TypeAlias = tuple[Example, Example]

_ANSWERS = ("chosen", "rejected")


def tokenize(templater: Templater, split: str, records: Records, longest: int) -> list[Pair]:
    """Tokenizes a split, drops the pairs that can teach nothing, and says how many those are."""
    pairs = [_pair(templater, record) for record in records]
    learnable = [pair for pair in pairs if all(example.count() for example in pair)]
    useful = [pair for pair in learnable if not np.array_equal(pair[0].tokens, pair[1].tokens)]
    summary = (
        f"{len(pairs)} records, {sum(a.was_cut or b.was_cut for a, b in pairs)} cut to "
        f"--max-seq-length {longest}, {len(pairs) - len(learnable)} with no token to learn, "
        f"{len(learnable) - len(useful)} dropped as their answers are equal"
    )
    if pairs and not useful and split != "valid":
        raise templater.call.error(f"No pair of the {split} set is left to learn: {summary}.")
    if pairs:
        _ranks.say(f"{split.capitalize()} set: {summary}.")
    return useful


def _pair(templater: Templater, record: Record) -> Pair:
    fields = {key: value for key, value in record.fields.items() if value is not None}
    is_chat = any(isinstance(fields.get(key), list) for key in _ANSWERS)
    for key in _ANSWERS if is_chat else ("prompt", *_ANSWERS):
        if key not in fields:
            raise templater.error(record, f"a record needs {key!r}, and this has {list(fields)}")
    system = templater.text(record, "system") if "system" in fields else ""
    if templater.tokenizer.has_chat_template or is_chat or isinstance(fields["prompt"], list):
        prompt, *both = _as_chats(templater, record, system)
    else:
        prompt, *both = _as_texts(templater, record, system)
    # A template may end a prompt in one way if it is still to be answered, and in another if not.
    offset = shared_length([prompt, *both])
    return templater.cut(record, both[0], offset), templater.cut(record, both[1], offset)


def _as_chats(templater: Templater, record: Record, system: str) -> list[list[int]]:
    """Returns the tokens of the prompt, and of the prompt with each answer."""

    def messages(key: str, role: str) -> Messages:
        if isinstance(record.fields[key], list):
            return templater.messages(record, key)
        return [{"role": role, "content": templater.text(record, key)}]

    chats = [messages(key, "assistant") for key in _ANSWERS]
    if all(chat[0]["role"] != "assistant" for chat in chats):  # Each repeats the prompt.
        shared = shared_length([chat[:-1] for chat in chats])
        prompt, chats = chats[0][:shared], [chat[shared:] for chat in chats]
    else:
        prompt = [] if record.fields.get("prompt") is None else messages("prompt", "user")
    if not prompt:
        raise templater.error(record, "the two answers need one prompt, and this has none")
    if system and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    asked = templater.chat(record, prompt, asks=True)
    return [asked, *(templater.chat(record, prompt + chat) for chat in chats)]


def _as_texts(templater: Templater, record: Record, system: str) -> list[list[int]]:
    """Does the same for a model without a chat template."""
    tokenizer, text = templater.tokenizer, templater.text(record, "prompt")
    prompt = list(tokenizer.encode(f"{system}\n\n{text}" if system else text))
    answers = (
        tokenizer.encode(templater.text(record, key), add_special_tokens=False) for key in _ANSWERS
    )
    return [prompt, *([*prompt, *answer, tokenizer.eos_token_id] for answer in answers)]
