"""Counts the machine instructions in the passes of the bfloat16 CUDA kernels, for sm_90a.

    PYTHONPATH=tests .venv/bin/python -m support.instructions

A pass is a loop with many paths, as options are branches. The one counted moves whole packs only,
takes every branch that computes an exp or a quotient, and is otherwise the shortest. So it has no
option set, and the least lucky logits: in each pack, one lies beyond a softcap. In a
divergence, it is that of rows whose best probabilities are far apart, which need no series.
"""

import re
import tempfile
from collections import namedtuple
from dataclasses import dataclass

from mlx_losses import _core

from support.cuda_code import compile_for_sm_90a, toolkit_folder, whole_source
from support.processes import run

PACK_SIZE = 8
WITHIN_CAP = "cross-entropy, all logits within the softcap"
# By a name for the reader: the variant, how many operands it reads, and its passes. The last of
# those writes one gradient.
KERNELS = {
    "cross-entropy": ("cross_entropy_bfloat16_fast", 1, 2),
    "cross-entropy, softcap": ("cross_entropy_bfloat16", 1, 2),
    WITHIN_CAP: ("cross_entropy_bfloat16", 1, 2),
    "KL from logits": ("kl_logits_bfloat16_bfloat16_fast", 2, 2),
    "JS from logits": ("js_logits_bfloat16_bfloat16_fast", 2, 3),
}

Instruction = namedtuple("Instruction", "is_guarded op operands target")


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = run(toolkit_folder("cu13") / "bin/nvdisasm", "--print-code", file.name)
    labels, code = {}, []
    for line in text.splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif match := re.match(r"\s*/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)(.*);", line):
            guard, op, operands = match.groups()
            target = re.search(r"\.L_\w+", operands) if op.startswith("BRA") else None
            is_guarded = bool(guard or (target and "," in operands))
            code.append(Instruction(is_guarded, op, operands, target and target[0]))
    return [each._replace(target=labels.get(each.target)) for each in code]


def _is_wide(instruction, op):
    return instruction.op.startswith(op) and ".128" in instruction.op


def _path(code, first, last, loads, stores, avoided):
    """Finds the path to count in one loop, or None if none moves that much."""
    # For each instruction: the best path to it, by its loads and stores so far.
    paths = {first: {(0, 0): (0, 0, ())}}
    for place in range(first, last + 1):
        here = code[place]
        moves = _is_wide(here, "LDG"), _is_wide(here, "STG")
        if here.op.startswith(("LDG", "STG", "CALL", *avoided)) and not any(moves):
            continue
        following = [place + 1] if here.target is None or here.is_guarded else []
        following = [last + 1] if place == last else [*following, here.target or 0]
        for (read, written), (special, length, path) in paths.pop(place, {}).items():
            moved = read + moves[0], written + moves[1]
            longer = special - here.op.startswith("MUFU"), length + 1, (*path, place)
            for after in (after for after in following if after > place):
                known = paths.setdefault(after, {})
                known[moved] = min(known.get(moved, longer), longer)
    found = paths.get(last + 1, {}).get((loads, stores))
    return found and [code[place] for place in found[2]]


def _loads_in_flight(path):
    """Counts the 16-byte loads that are issued before anything reads one of them."""
    pending = set()
    for instruction in path:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]
        if pending & set(registers[1:]):
            break
        if _is_wide(instruction, "LDG"):
            pending |= set(range(registers[0], registers[0] + 4))
    return len(pending) // 4


@dataclass
class Counts:
    per_element: list[float]  # For each pass.
    loads_in_flight: int  # In the pass that has the fewest.


def count(cubin, operands, passes, batch, avoided=()):
    code = disassemble(cubin)
    loops = [(each.target, end) for end, each in enumerate(code) if (each.target or end) < end]

    def paths(stores):
        found = (_path(code, *loop, operands * batch, stores, avoided) for loop in loops)
        return [path for path in found if path and any("EX2" in each.op for each in path)]

    # Options may have a last pass of their own, and a pass may leave its stores out.
    counted = [*paths(0)[: passes - 1], min(paths(batch), key=len)]
    assert len(counted) == passes
    per_element = [len(path) / (batch * PACK_SIZE) for path in counted]
    return Counts(per_element, min(map(_loads_in_flight, counted)))


def count_kernel(name, major=12):
    short_name, operands, passes = KERNELS[name]
    (variant,) = (v for v in _core.gpu_variants() if v.name() == f"mlx_losses_{short_name}")
    compiled = compile_for_sm_90a(whole_source(variant), major)
    avoided = ["MUFU.RCP"] if name == WITHIN_CAP else []
    return compiled, count(compiled.cubin, operands, passes, variant.batch(), avoided)


if __name__ == "__main__":
    for name in KERNELS:
        compiled, counts = count_kernel(name)
        terms = " + ".join(f"{each:.1f}" for each in counts.per_element)
        print(
            f"{name}: {terms} = {sum(counts.per_element):.1f} instructions per element, "
            f"{counts.loads_in_flight} loads in flight, {compiled.registers} registers, "
            f"{compiled.spilled_bytes} bytes spilled"
        )
