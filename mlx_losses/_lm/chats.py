"""Finds the assistant's turns among the tokens of a chat."""

from collections.abc import Iterator
from typing import Any

from .examples import Example, Messages, Templater
from .records import Record


def shared_length(lists: list[list[Any]]) -> int:
    """Returns how many first items all the lists have in common."""
    columns = enumerate(zip(*lists, strict=False))
    return next((i for i, c in columns if c.count(c[0]) < len(c)), min(map(len, lists)))


def turns(templater: Templater, record: Record, chat: Messages) -> Iterator[Example]:
    """Yields each of the assistant's turns, after the chat so far, as the model is given it.

    A template may write a turn in one way while it is the last, and in another later, as those do
    that drop earlier reasoning. So one example need not be the start of the next.
    """
    for number, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        before = chat[:number]
        tokens = templater.chat(record, [*before, message])
        prompt = templater.chat(record, before, asks=True) if before else []
        if not before or tokens[: len(prompt)] != prompt:
            # The template has rewritten the prompt, so only a turn with no words shows its end.
            prompt = templater.chat(record, [*before, {"role": "assistant", "content": ""}])
        yield (example := templater.cut(record, tokens, shared_length([prompt, tokens])))
        if example.was_cut and not example.count():
            return
