"""Cuts a text into windows of tokens, as llama.cpp's perplexity tool does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._accuracy import Array
from ..._arguments.call import Call
from ..._lm.text import read_tokens
from ..._teacher_cache.cache import Passage


@dataclass(frozen=True)
class Windows:
    tokens: Array  # Of shape (windows, context).
    tokenizer: Any
    start_token: int | None  # In the place of each window's first token.

    @staticmethod
    def cut(
        call: Call, tokenizer: Any, start: int | None, path: Path, context: int, most: int | None
    ) -> "Windows":
        """Reads only as much of the text as `most` windows need."""
        runs, count = [np.array([] if start is None else [start], np.int32)], 0
        for run in read_tokens(call, tokenizer, path):
            runs.append(np.array(run, np.int32))
            if most and (count := count + len(run)) >= most * context:
                break
        if len(ids := np.concatenate(runs)) < context:
            raise call.error(
                f"--text {path} is too short: it has {len(ids)} tokens, and one window needs "
                f"{context}. Pass a longer text, or a smaller --context."
            )
        tokens = ids[: len(ids) // context * context].reshape(-1, context)[:most]
        if start is not None:
            tokens[:, 0] = start
        return Windows(tokens, tokenizer, start)

    @property
    def passages(self) -> list[Passage]:
        return [Passage.of(tokens[:-1], self.start) for tokens in self.tokens]

    @property
    def start(self) -> int:
        """The first position whose prediction counts. Each has half a window to go by."""
        return int(self.tokens.shape[1] // 2)

    def decode(self, ids: Any) -> str:
        return str(self.tokenizer.decode([int(i) for i in np.atleast_1d(ids) if i >= 0]))
