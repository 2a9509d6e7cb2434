"""Cuts a text into chunks of tokens, as llama.cpp's perplexity tool does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._accuracy import Array
from ..._arguments.call import Call


def read_text(call: Call, path: Path) -> str:
    """Reads a text file without its BOM, and turns line ends of any kind into newlines."""
    try:
        # This tells UTF-8 from UTF-16 by the first bytes, whether or not they are JSON.
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise call.error(f"--text {path} cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise call.error(f"--text {path} is not text in UTF-8 or UTF-16 ({error}).") from None
    if "\0" in text:
        raise call.error(f"--text {path} is not text: it holds zero bytes.")
    return text


@dataclass(frozen=True)
class Chunks:
    tokens: Array  # Of shape (chunks, context).
    tokenizer: Any

    @staticmethod
    def cut(
        call: Call, tokenizer: Any, text: str, path: Path, context: int, most: int | None
    ) -> "Chunks":
        start_token = tokenizer.bos_token_id
        adds_start = start_token is not None and tokenizer.encode("")[:1] == [start_token]
        ids = [start_token] * adds_start
        ids += tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(ids) < context:
            raise call.error(
                f"--text {path} is too short: it has {len(ids)} tokens, and one chunk needs "
                f"{context}. Pass a longer text, or a smaller --context."
            )
        tokens = np.array(ids[: len(ids) // context * context], np.int32).reshape(-1, context)
        if adds_start:
            tokens[:, 0] = start_token
        return Chunks(tokens[:most], tokenizer)

    @property
    def start(self) -> int:
        """The first position whose prediction counts. Each has half a chunk to go by."""
        return int(self.tokens.shape[1] // 2)

    def decode(self, ids: Any) -> str:
        return str(self.tokenizer.decode([int(i) for i in np.atleast_1d(ids) if i >= 0]))
