"""Decides how one pass over the tokens is cut up. The rest of this package only follows the plan.

A chunk is a range of the selected tokens. Within a chunk, a matmul can work on a tile, which is a
range of the classes. A trained weight then needs no second copy of its gradient, and a CPU can
convert the weight to float32 piece by piece.
"""

from dataclasses import dataclass

import mlx.core as mx

from .. import _blas
from .._lazy.nodes import Matmul, Shared

# Enough for a matmul to run at full speed.
CPU_TOKENS, GPU_TOKENS = 512, 1024

# Of chunks, and of tiles over all chunks. MLX's transforms recurse along the chain that these
# form, and a far longer one overflows the stack.
MOST_STEPS = 2048

_GPU_TILES = 4
_MOST_TILE_BYTES = 16 << 20
_FEWEST_TILE_CLASSES = 64
# For fewer, converting the weight takes longer than multiplying it as it is.
_FEWEST_TOKENS_TO_CONVERT = 32


@dataclass(frozen=True)
class MatmulPlan:
    converts: bool = False  # Multiplies in float32, and converts the weight a tile at a time.
    backward_by_tiles: bool = False
    tiles: tuple[slice, ...] = ()


@dataclass(frozen=True)
class Plan:
    chunks: tuple[slice, ...]
    matmuls: dict[Matmul, MatmulPlan]  # Each comes after those that it needs.
    sums_in_float32: bool = False  # For the gradients of half-precision weights.


@dataclass(frozen=True)
class Job:
    """What a plan is made for."""

    matmuls: list[Matmul]
    tokens: int  # All of them, which sets how much memory a pass may take.
    selected: int  # Those that reach the matmuls.
    chunk_size: int | None  # The caller's wish.
    on_cpu: bool


def plan_whole(job: Job) -> Plan:
    """Plans a single chunk of ordinary matmuls."""
    return Plan((slice(0, job.selected),), dict.fromkeys(job.matmuls, MatmulPlan()))


def plan_pass(job: Job, trained: list[Shared]) -> Plan:
    """Plans a pass that sums the gradients of `trained`. A forward pass has none."""
    size = job.chunk_size or _default_chunk_size(job, trained)
    chunks = _ranges(job.selected, max(size, _ceil(job.selected, MOST_STEPS)))
    matmuls = {matmul: _plan_matmul(job, matmul, trained, len(chunks)) for matmul in job.matmuls}
    # In half precision, the error of a sum would grow with the number of chunks.
    return Plan(chunks, matmuls, sums_in_float32=len(chunks) > 2)


def _default_chunk_size(job: Job, trained: list[Shared]) -> int:
    """Returns the size for full speed, or all the tokens where chunks would save no memory."""
    size = max(_fast_chunk_size(job, matmul, trained) for matmul in job.matmuls)
    saved = max(_logits_bytes(matmul, job.selected - size) for matmul in job.matmuls)
    if saved <= sum(_bytes_for_sums(matmul, trained) for matmul in job.matmuls):
        size = job.selected
    if any(_converts(job, matmul) for matmul in job.matmuls):
        # Two chunks need no float32 sum, and leave room for the converted tiles.
        return min(size, _ceil(job.tokens, 2))
    return size


def _fast_chunk_size(job: Job, matmul: Matmul, trained: list[Shared]) -> int:
    if job.on_cpu:
        return CPU_TOKENS
    # Each chunk passes over the whole sum, which a GPU does slowly beside its matmuls.
    return max(GPU_TOKENS, matmul.hidden_size) if matmul.weight in trained else GPU_TOKENS


def _bytes_for_sums(matmul: Matmul, trained: list[Shared]) -> int:
    """Estimates what chunks add to the gradients: a float32 sum, or a tile on its way into one."""
    arrays = [operand.array for operand in matmul.operands if operand in trained]
    return sum(a.size * (4 if a.itemsize < 4 else 1) for a in arrays if a.ndim == 2)


def _plan_matmul(job: Job, matmul: Matmul, trained: list[Shared], chunks: int) -> MatmulPlan:
    converts, weight = _converts(job, matmul), matmul.weight.array
    trains_matrix = any(part in trained and part is not matmul.bias for part in matmul.operands)
    # One chunk's gradient for the whole matrix takes no extra memory if there are no other chunks,
    # or if the matmul adds it into the sum, as the CPU's does in float32.
    adds_in_place = job.on_cpu and weight.dtype == mx.float32
    fits_whole = weight.dtype == matmul.dtype and (chunks == 1 or adds_in_place)

    count = _GPU_TILES
    if job.on_cpu:
        count = _ceil(matmul.width, _cpu_tile_classes(job, matmul, _ceil(job.selected, chunks)))
    count = min(count, max(MOST_STEPS // (len(job.matmuls) * chunks), 1))
    tiles = _ranges(matmul.width, _ceil(matmul.width, count))
    return MatmulPlan(converts, converts or (trains_matrix and not fits_whole), tiles)


def _converts(job: Job, matmul: Matmul) -> bool:
    """Says whether to multiply in float32. MLX's other CPU matmuls are tens of times slower."""
    return (
        job.on_cpu
        and matmul.weight.array.dtype != mx.float32
        and matmul.dtype != mx.float64
        and job.selected >= _FEWEST_TOKENS_TO_CONVERT
        and _blas.name() is not None
    )


def _cpu_tile_classes(job: Job, matmul: Matmul, rows: int) -> int:
    """Sizes a tile, which has three float32 copies of its part of the weight and of the logits."""
    room = min(_MOST_TILE_BYTES, _logits_bytes(matmul, job.tokens) // 4)
    return max(room // (12 * (matmul.hidden_size + rows)), _FEWEST_TILE_CLASSES)


def _logits_bytes(matmul: Matmul, rows: int) -> int:
    return rows * matmul.width * matmul.dtype.size


def _ranges(length: int, most: int) -> tuple[slice, ...]:
    """Cuts `length` into as few ranges as will do, of about one size."""
    count = _ceil(length, most)
    return tuple(slice(i * length // count, (i + 1) * length // count) for i in range(count))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
