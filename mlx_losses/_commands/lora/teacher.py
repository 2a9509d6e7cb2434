"""The teacher of a fine-tune: a second model in memory, or its cache."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..._arguments.call import Call
from ..._lm.checkpoint import Checkpoint
from ..._lm.logits import count_classes
from ..._lm.package import import_mlx_lm
from ..._lm.vocabulary import Vocabulary, shared_classes
from ..._teacher_cache.cache import Passage, TeacherCache
from .options import LossOptions


class CachedModel(nn.Module):
    """Stands in for the teacher. It gives the logits of `states`, whatever tokens it is given."""

    def __init__(self, cache: TeacherCache) -> None:
        super().__init__()
        self.cache, self.head = cache, cache.head
        self.states = cache.blank((1, 2))

    def states_of(self, batch: mx.array, lengths: mx.array) -> mx.array:
        offsets, ends = np.array(lengths).T
        return self.cache.hidden_of_batch(batch[:, :-1], map(_first_scored, offsets), ends)

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.head(self.states)


@dataclass(frozen=True)
class Teacher:
    call: Call
    model: Any
    vocabulary: Vocabulary
    student_vocabulary: Vocabulary

    @staticmethod
    def prepare(call: Call, args: SimpleNamespace, options: LossOptions) -> "Teacher | None":
        """Checks the tokenizers, then loads the teacher or fills its cache."""
        if not (args.train and (options.teacher or options.teacher_cache)):
            return None
        student = Checkpoint(call, "--model", args.model, args.trust_remote_code)
        live = Checkpoint(call, "--teacher", options.teacher or "", args.trust_remote_code)
        if not options.teacher_cache:
            live.vocabulary.check_agrees(call, student.vocabulary)
            return Teacher(call, live.load(), live.vocabulary, student.vocabulary)
        given = live if options.teacher else None
        cache = TeacherCache(call, Path(options.teacher_cache), given, "--teacher")
        cache.vocabulary.check_agrees(call, student.vocabulary)
        cache.fill(_passages(call, args, student))
        return Teacher(call, CachedModel(cache), cache.vocabulary, student.vocabulary)

    def shared_classes(self, student: Any) -> int | None:
        widths = count_classes(self.call, student), count_classes(self.call, self.model)
        return shared_classes(
            self.call, self.student_vocabulary, widths[0], self.vocabulary, widths[1]
        )


def _passages(call: Call, args: SimpleNamespace, student: Checkpoint) -> list[Passage]:
    """Lists the training set's inputs, as mlx-lm's batches will hold them."""
    dataset = import_mlx_lm(call, "tuner.datasets").load_dataset(args, student.tokenizer)[0]
    examples = (dataset.process(dataset[i]) for i in range(len(dataset)))
    return [
        Passage.of(tokens[: args.max_seq_length - 1], _first_scored(offset))
        for tokens, offset in examples
    ]


def _first_scored(offset: int) -> int:
    """Returns the position that predicts the first token after a prompt of this length."""
    return max(offset - 1, 0)
