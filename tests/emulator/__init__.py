"""Builds the Metal emulator from the very text that the extension hands to Metal."""

import ctypes
import re
from functools import cache
from pathlib import Path

from toolchain import ROOT, build

from mlx_losses import _core

HERE = Path(__file__).parent
FLAGS = ["-O1", "-Wno-unknown-pragmas", f"-I{HERE / 'include'}"]
DEVICE = [HERE / "threadgroup.cpp", HERE / "device.cpp", ROOT / "csrc/plan.cpp"]


def _registration(variant, edit):
    name = variant.name()
    types = (str(dtype).split(".")[-1] for dtype in (variant.input_type, variant.target_type))
    arguments = ", ".join([f'"{variant.kernel}"', *(f"emulator::Type::{t}" for t in types)])
    source = re.sub(r"\[\[.*?\]\]", "", edit(variant.metal_source()))  # Metal's attributes.
    return f"""
        namespace {name} {{
        {source}
        const bool added = emulator::add_variant<run_loss, losses::Params>({arguments});
        }}
        #undef KERNEL
        #undef INPUT
        #undef TARGET
    """


def variant_sources(variants, edit=str):
    """One C++ file per kernel. `edit` may alter each variant's text."""
    files = {}
    for variant in variants:
        files.setdefault(variant.kernel, '#include "tests/emulator/variant.h"\n')
        files[variant.kernel] += _registration(variant, edit)
    return list(files.values())


@cache
def library():
    sources = [*variant_sources(_core.gpu_variants()), *DEVICE, HERE / "back_end.cpp"]
    return ctypes.CDLL(str(build(sources, [*FLAGS, "-shared", "-DRUNS_ON_CPU_BUFFERS"])))


def install(thread_limit=1024):
    """From now on, CPU streams run the Metal source."""
    library().set_thread_limit(thread_limit)
    _core.use_kernels_at(ctypes.cast(library().find_kernel, ctypes.c_void_p).value)
