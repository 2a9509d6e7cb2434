"""The samples that `dwq` trains and validates on. For a seed, they are those of mlx-lm's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ..._arguments.call import Call
from ..._lm.examples import Example, Templater, learnable
from ..._lm.records import Data, Record
from ..._lm.text import read_tokens, start_token
from ..._training.batches import in_groups

_VALIDATION_SAMPLES = 32
# A short text is cut into about this many samples, of at least so many tokens.
_FEWEST_SAMPLES, _FEWEST_TOKENS = 10, 16

Groups = list[Sequence[Example]]


def read(call: Call, args: SimpleNamespace, data: Data, templater: Templater) -> dict[str, Groups]:
    """Returns the batches of each split, in the order in which they are used."""
    example: Callable[[int], Example]
    if (path := Path(data.name)).suffix.lower() == ".txt":
        windows = _windows(call, templater, path, args.max_seq_length)
        count, example = len(windows), windows.__getitem__
    else:
        records = data.read(["train"])["train"]
        count, example = len(records), lambda index: templater.example(records[index])
    if count < 2:
        raise call.error(f"{data} needs at least 2 samples: one to train on, and one to validate.")

    order = np.random.RandomState(args.seed).permutation(count).tolist()
    # Where mlx-lm would be left without a batch to validate on, a tenth is held out.
    trained = args.num_samples
    if count - trained < min(args.batch_size, _VALIDATION_SAMPLES):
        trained = min(trained, count - min(max(count // 10, 1), _VALIDATION_SAMPLES))
    chosen = {"train": order[:trained], "valid": order[trained:][:_VALIDATION_SAMPLES]}
    splits = {}
    for name, indices in chosen.items():
        useful = learnable(call, name, list(map(example, indices)), args.max_seq_length)
        splits[name] = _in_mlx_lm_order(useful, args.batch_size, args.seed)
    return splits


def _in_mlx_lm_order(examples: list[Example], size: int, seed: int) -> Groups:
    """Its files of targets are numbered in this order. The short batch, which it drops, is last."""
    groups = in_groups(sorted(examples, key=lambda example: len(example.tokens)), size)
    whole = len(examples) // size
    return [*(groups[i] for i in np.random.RandomState(seed).permutation(whole)), *groups[whole:]]


def _windows(call: Call, templater: Templater, path: Path, longest: int) -> list[Example]:
    """Cuts a plain text into samples, each after any start token."""
    runs = read_tokens(call, templater.tokenizer, path)
    tokens = np.concatenate([np.array(run, np.int32) for run in runs])
    start = [] if (token := start_token(templater.tokenizer)) is None else [token]
    length = min(longest - len(start), max(-(-len(tokens) // _FEWEST_SAMPLES), _FEWEST_TOKENS))
    record = Record({}, str(path), {})
    starts = range(0, len(tokens), length)
    return [templater.cut(record, [*start, *tokens[i : i + length]], 0) for i in starts]
