"""Train LoRA adapters by DPO to prefer each prompt's chosen answer, with one model in memory."""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import adapters
import mlx.core as mx
import preferences
import training
from tqdm import tqdm

from mlx_losses import lm, objectives

HELD_OUT = 0.2
# Half of a CPU's default, and a quarter of a GPU's: the head's memory shrinks with it.
CHUNK_SIZE = 256

Pair = tuple[adapters.Exchange, adapters.Exchange]
Batch = tuple[mx.array, mx.array, mx.array]  # Tokens, mask, and the reference's log-probabilities.


def parse_arguments() -> argparse.Namespace:
    parser = adapters.make_parser(__doc__, "dpo")
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="JSON lines with prompt, chosen and rejected (default: built-in sums)",
    )
    add("--pairs", type=training.positive, default=4, help="in each step (default: 4)")
    add("--beta", type=training.above_zero, default=0.1, help="(default: 0.1)")
    add("--max-length", type=training.positive, default=1024, help="in tokens (default: 1024)")
    return parser.parse_args()


def tokenize(tokenizer: Any, record: preferences.Preference, max_length: int) -> Pair:
    prompt = adapters.prompt_tokens(tokenizer, record.prompt)
    if not 0 < len(prompt) < max_length:
        raise SystemExit(
            f"{record.place}: the prompt has {len(prompt)} tokens. It needs at least one, and "
            f"fewer than --max-length {max_length}."
        )

    def exchange(answer: str) -> adapters.Exchange:
        tokens = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        return prompt, tokens[: max_length - len(prompt)]

    return exchange(record.chosen), exchange(record.rejected)


def main() -> None:
    arguments = parse_arguments()
    mx.random.seed(arguments.seed)
    draw = random.Random(arguments.seed)
    records = preferences.read(arguments.data) if arguments.data else preferences.built_in(draw)
    model, tokenizer = adapters.load_with_adapters(arguments.model)
    pairs = [tokenize(tokenizer, record, arguments.max_length) for record in records]
    seen, held_out = adapters.hold_out(pairs, HELD_OUT, draw)
    stats = lm.make_token_stats(model, chunk_size=CHUNK_SIZE)

    def with_reference(name: str, pairs: list[Pair]) -> list[Batch]:
        """Scores batches now, while the model still is its own reference."""
        batches = []
        for start in tqdm(range(0, len(pairs), arguments.pairs), name, unit="batch"):
            chosen, rejected = zip(*pairs[start : start + arguments.pairs], strict=True)
            tokens, mask = adapters.pad(chosen + rejected)
            batches.append((tokens, mask, stats(model, tokens, mask).log_prob))
            mx.eval(batches[-1])
        return batches

    for_training = with_reference("reference", seen[: arguments.steps * arguments.pairs])
    for_testing = with_reference("reference, held out", held_out)

    def accuracy() -> float:
        """The share of held-out pairs whose chosen answer has gained more. A tie counts half."""
        right = 0.0
        for tokens, mask, reference in for_testing:
            chosen, rejected = mx.split(
                (stats(model, tokens, mask).log_prob - reference).sum(-1), 2
            )
            right += float((mx.sign(chosen - rejected) + 1).sum()) / 2
        return right / len(held_out)

    def loss(tokens: mx.array, mask: mx.array, reference: mx.array) -> mx.array:
        log_probs = stats(model, tokens, mask).log_prob
        return objectives.dpo(log_probs, reference, mask[:, 1:], beta=arguments.beta)

    accuracies: dict[int, float] = {}

    def batches() -> Iterator[Batch]:
        for step, batch in zip(range(arguments.steps), itertools.cycle(for_training)):
            if step % max(arguments.steps // 4, 1) == 0:
                accuracies[step] = accuracy()
            yield batch

    losses = training.train("DPO", model, loss, batches(), arguments.steps, arguments.learning_rate)
    adapters.save(model, arguments.adapter_path)
    accuracies[arguments.steps] = accuracy()
    print(f"held-out accuracy before: {accuracies[0]:.3f}")
    print(f"held-out accuracy after: {accuracies[arguments.steps]:.3f}")
    panels = {"DPO loss": dict(enumerate(losses)), "held-out accuracy": accuracies}
    training.save_panels(arguments.plot, panels)


if __name__ == "__main__":
    main()
