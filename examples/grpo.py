"""Train LoRA adapters by GRPO to add two digits and say nothing else."""

import argparse
import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Any

import adapters
import mlx.core as mx
import training
from mlx_lm.models.cache import make_prompt_cache
from sums import QUESTIONS, Question
from tqdm import tqdm

from mlx_losses import lm, objectives

HELD_OUT = 0.1
LONGEST_REPLY = 12  # In tokens.


def parse_arguments() -> argparse.Namespace:
    parser = adapters.make_parser(__doc__, "grpo")
    add = parser.add_argument
    add("--prompts", type=training.positive, default=2, help="in each step (default: 2)")
    add("--group-size", type=training.positive, default=6, help="replies to each (default: 6)")
    add("--temperature", type=training.above_zero, default=0.9, help="(default: 0.9)")
    arguments = parser.parse_args()
    if arguments.group_size < 2:
        parser.error("--group-size must be at least 2, as a reply is judged against its group")
    return arguments


def sample(
    model: Any, prompt: list[int], count: int, temperature: float, ends: set[int]
) -> list[list[int]]:
    """Draws replies to one prompt. Each includes the token that ended it."""
    cache, tokens = make_prompt_cache(model), mx.array([prompt] * count)
    replies: list[list[int]] = [[] for _ in range(count)]
    # Nothing asks for these logits, so the head does not run on the prompt.
    model(tokens[:, :-1], cache=cache)
    for _ in range(LONGEST_REPLY):
        logits = model(tokens[:, -1:], cache=cache).astype(mx.float32)
        tokens = mx.random.categorical(logits / temperature)
        for reply, token in zip(replies, tokens, strict=True):
            if ends.isdisjoint(reply):
                reply.append(int(token))
        if all(reply[-1] in ends for reply in replies):
            break
    return replies


def main() -> None:
    arguments = parse_arguments()
    mx.random.seed(arguments.seed)
    seen, held_out = adapters.hold_out(QUESTIONS, HELD_OUT, random.Random(arguments.seed))
    model, tokenizer = adapters.load_with_adapters(arguments.model)
    # The gradient is only right for the distribution that the replies were drawn from.
    stats = lm.make_token_stats(model, temperature=arguments.temperature)

    def ask(question: Question) -> tuple[list[adapters.Exchange], list[float]]:
        """Returns a group of replies, and their rewards."""
        prompt, ends = adapters.prompt_tokens(tokenizer, question.prompt), tokenizer.eos_token_ids
        replies = sample(model, prompt, arguments.group_size, arguments.temperature, ends)
        texts = [tokenizer.decode([t for t in reply if t not in ends]) for reply in replies]
        return [(prompt, reply) for reply in replies], list(map(question.reward, texts))

    def held_out_reward() -> float:
        questions = tqdm(held_out, "held out", unit="prompt")
        return statistics.mean(reward for question in questions for reward in ask(question)[1])

    def loss(tokens: mx.array, mask: mx.array, advantages: mx.array) -> mx.array:
        return objectives.grpo(stats(model, tokens, mask).log_prob, advantages, mask[:, 1:])

    mean_rewards: dict[int, float] = {}

    def batches() -> Iterator[tuple[mx.array, ...]]:
        questions = itertools.cycle(seen)
        for step in range(arguments.steps):
            groups = [ask(next(questions)) for _ in range(arguments.prompts)]
            rewards = mx.array([rewards for _, rewards in groups])
            mean_rewards[step] = float(rewards.mean())
            tokens, mask = adapters.pad([exchange for group, _ in groups for exchange in group])
            yield tokens, mask, objectives.group_advantages(rewards).flatten()

    before = held_out_reward()
    training.train("GRPO", model, loss, batches(), arguments.steps, arguments.learning_rate)
    adapters.save(model, arguments.adapter_path)
    after = held_out_reward()
    print(f"held-out reward before: {before:.3f}")
    print(f"held-out reward after: {after:.3f}")
    panels = {"reward": mean_rewards, "held-out reward": {0: before, arguments.steps: after}}
    training.save_panels(arguments.plot, panels)


if __name__ == "__main__":
    main()
