"""Checks a linear loss, which runs in chunks, on the default device: its values and its memory."""

import mlx.core as mx
import numpy as np

from ... import linear_cross_entropy
from ..._accuracy import Array, to_numpy
from .. import machine, measure

CHUNKS = 16


def _operands(tokens: int, classes: int, dtype: mx.Dtype) -> list[mx.array]:
    random, width = np.random.default_rng(0), 16
    floats = random.normal(0, 1, (tokens, width)), random.normal(0, 0.25, (classes, width))
    operands = [mx.array(x).astype(dtype) for x in floats]
    operands.append(mx.array(random.integers(0, classes, tokens)))
    mx.eval(operands)
    return operands


def _step(hidden: mx.array, weight: mx.array, targets: mx.array) -> list[mx.array]:
    """Returns each token's loss, and the gradients of their sum."""
    size = len(hidden) // CHUNKS
    losses, gradients = mx.vjp(
        lambda h, w: linear_cross_entropy(h, w, targets, chunk_size=size),
        [hidden, weight],
        [mx.ones(len(hidden))],
    )
    return [*losses, *gradients]


def _exact(hidden: Array, weight: Array, targets: Array) -> list[Array]:
    exps = np.exp(hidden @ weight.T)
    probs, chosen = exps / exps.sum(1, keepdims=True), (np.arange(len(targets)), targets)
    losses = -np.log(probs[chosen])
    probs[chosen] -= 1
    return [losses, probs @ weight, probs.T @ hidden]


def value_error(dtype: mx.Dtype) -> float:
    """Returns the worst error against float64, as a multiple of the tolerance.

    Each result is evaluated alone, with the others dropped.
    """
    # A few roundings. Some GPUs multiply float32 with the digits of float16.
    in_float32 = 2**-8 if machine.uses_gpu() else 2**-16
    tolerance = {mx.bfloat16: 2**-6, mx.float16: 2**-8}.get(dtype, in_float32)
    operands, errors = _operands(256, 2048, dtype), []
    with measure.no_buffer_cache():
        for place, want in enumerate(_exact(*map(to_numpy, operands))):
            got = to_numpy(_step(*operands)[place])
            errors.append(np.abs(got - want).max() / np.abs(want).max() / tolerance)
    return float(np.max(errors))


def live_chunks() -> float:
    """Measures the peak memory beyond the results, in chunks of logits."""
    # A GPU's chunks must dwarf the workspace of its matmul.
    size, classes = (512, 32768) if machine.uses_gpu() else (128, 8192)
    with measure.no_buffer_cache():
        results = _step(*_operands(CHUNKS * size, classes, mx.float32))
        peak = measure.peak_bytes(results) - sum(result.nbytes for result in results)
    return peak / (size * classes * mx.float32.size)


def most_live_chunks() -> int:
    """Returns how many may be alive. A GPU may free one a little after it allocates the next."""
    return 4 if machine.uses_gpu() else 2
