"""The reference of `kld`: a teacher cache where that can be, and otherwise a second model."""

import argparse
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from ... import _ranks
from ..._accuracy import Array
from ..._arguments.call import Call
from ..._lm.model_folder import ModelFolder
from ..._lm.text import start_token
from ..._teacher_cache.cache import Passage, TeacherCache
from ..._teacher_cache.head import StoredHead
from ..._teacher_cache.teacher import LiveTeacher
from .text import Windows


class Reference:
    """Making one loads no weight. `scratch` takes the cache if the user keeps none."""

    def __init__(
        self, call: Call, args: argparse.Namespace, like: ModelFolder, scratch: Path
    ) -> None:
        self._call, self._args, self.source = call, args, None
        if args.reference:
            self.source = ModelFolder(call, "--reference", args.reference, args.trust_remote_code)
        self.cache = TeacherCache(call, args.cache or scratch, self.source, "--reference")
        self._tokenizer = (self.source or like).tokenizer
        # If so, the models too must run without a KV cache, to be comparable.
        self.is_outdated = self.cache.is_outdated(like)
        if self.is_outdated and self.source:
            _ranks.warn(call, f"{self.cache.outdated} It is not used, and stays as it is.")
            self.cache = TeacherCache(call, scratch, self.source, "--reference")
            self.is_outdated = False
        elif self.is_outdated:
            _ranks.warn(
                call, f"{self.cache.outdated} So are these figures. Pass --reference for true ones."
            )

    def cut_text(self) -> Windows:
        def cut(start: int | None) -> Windows:
            args = self._args
            return Windows.cut(
                self._call, self._tokenizer, start, args.text, args.context, args.chunks
            )

        windows = cut(start_token(self._tokenizer))
        if self.source or self.cache.holds(windows.passages):
            return windows
        # A cache of format version 1 lacks a start token that only the chat template names.
        return plain if self.cache.holds((plain := cut(None)).passages) else windows

    def prepare(self, windows: Windows) -> Callable[[Array], mx.array]:
        """Returns a function from a window's inputs to the logits of the positions that count."""
        if self.source and not self._args.cache and not self._can_be_stored(self.source):
            teacher = LiveTeacher.load(self._call, self.source)
            return lambda inputs: teacher.logits(mx.array(inputs[None]))[0, windows.start :]
        cache = self.cache
        cache.fill(windows.passages)
        return lambda inputs: cache.head(cache.hidden(Passage.of(inputs, windows.start)))

    def _can_be_stored(self, source: ModelFolder) -> bool:
        model, _ = source.open()
        try:
            StoredHead.of_model(self._call, str(source), model)
        except ValueError:
            _ranks.say(f"The head of {source} cannot be stored, so that model stays in memory.")
            return False
        return True
