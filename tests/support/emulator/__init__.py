"""Runs the real Metal launcher, and the very text that it hands to Metal, on Linux.

The launcher talks to a stand-in for MLX's encoder (encoder.cpp), which sends each dispatch to a
device process: the Metal source on fibers (gpu.cpp), or the CPU kernels under qemu.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from itertools import starmap
from pathlib import Path

import mlx.core as mx

from mlx_losses import _core

from support import MLX, ROOT
from support.compiler import ZIG, cached, compile_all, link
from support.metal_rules import as_cpp, kernel_parameters
from support.skips import need

HERE = Path(__file__).parent
# More inlining would only slow the compiler down.
FLAGS = ["-O1", "-fno-inline-functions-called-once", "--param=max-inline-insns-single=15"]
FLAGS += ["-Wno-unknown-pragmas", f"-I{HERE / 'include'}"]
MACROS = 5  # The lines that name a variant.
SANITIZERS = {
    None: [],
    "address and undefined": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}


def _argument(parameter):
    """Writes what Metal would pass, going by the parameter's attribute alone."""
    if parameter.attribute == "buffer" and parameter.type.endswith("&"):
        return f"arguments.bytes<{parameter.type[:-1]}>({parameter.index})"
    return {
        "buffer": f"arguments.buffer({parameter.index})",
        "threadgroup_position_in_grid": "uint3{at.group_x, at.group_y, 0}",
        "thread_position_in_threadgroup": "uint3{at.in_group, 0, 0}",
    }[parameter.attribute]


def _split(source):
    """Splits off a variant's macros, and the text that uses none of them."""
    *macros, text = source.split("\n", MACROS)
    common, marker, own = text.partition("using Input = LOSS_INPUT")
    assert "LOSS_" not in common
    return [m for m in macros if "LOSS_FAST_PATH" not in m], common, marker + own


def _registration(name, source):
    macros, _, own = _split(source)
    arguments = ", ".join(map(_argument, kernel_parameters(source)))
    return f"""
        namespace {name} {{
        {chr(10).join(macros)}
        namespace losses {{
        using namespace ::losses;
        {as_cpp(own, "emulator::threadgroup_floats")}
        const auto entry = emulator::entries()["{name}"] =
            [](const emulator::Arguments& arguments, const emulator::Thread& at) {{
              run_loss({arguments});
            }};
        }}
        #undef LOSS_KERNEL
        #undef LOSS_INPUT
        #undef LOSS_TARGET
        #undef LOSS_BATCH
    """


@cache
def gpu(sanitizer=None, only=None, edit=str):
    """Builds a device with every variant or `only` one, its text passed through `edit`.

    Returns its command. To compile in good time, the variants share their common text, and
    LOSS_FAST_PATH is a variable.
    """
    variants = [v for v in _core.gpu_variants() if not v.is_fast_path and only in (None, v.name())]
    files = []
    for some in filter(None, (variants[::2], variants[1::2])):
        sources = {variant.name(): edit(variant.metal_source()) for variant in some}
        (common,) = {_split(source)[1] for source in sources.values()}
        head = '#include "tests/support/emulator/gpu.h"\n'
        head += f"#define LOSS_FAST_PATH emulator::is_fast_path\n{common}}}"
        files.append(head + "".join(starmap(_registration, sources.items())))
    objects = compile_all([*files, HERE / "gpu.cpp"], FLAGS + SANITIZERS[sanitizer])
    objects += compile_all([HERE / "threadgroup.cpp"], ["-O2", "-fcf-protection=none"])
    # TSan cannot start in every randomized address space.
    prefix = ["setarch", "-R"] if sanitizer else []
    return [*prefix, link(objects, SANITIZERS[sanitizer])]


@cache
def arm_cpu():
    """Builds a device that runs the NEON kernels, by Clang as on a Mac."""
    gcc = ["aarch64-linux-gnu-g++"]
    need("qemu-aarch64", *gcc)
    clang = [*ZIG, "c++", "-target", "aarch64-linux-gnu"]
    flags = ["-O1", "-ffp-contract=fast", "-DFIND_KERNEL=find_kernel_baseline"]
    objects = compile_all([ROOT / "csrc/backend/cpu/kernels.cpp"], flags, clang)
    # To link, Zig would first spend minutes building a C++ library.
    objects += compile_all([HERE / "foreign_cpu.cpp"], ["-O2"], gcc)
    return ["qemu-aarch64", link(objects, ["-static"], gcc)]


@cache
def _launcher():
    sources = [HERE / "encoder.cpp", ROOT / "csrc/backend/metal/launcher.cpp"]
    # The rest of what it calls comes from the extension's own sources.
    sources += [ROOT / "csrc/backend/geometry.cpp", ROOT / "csrc/backend/variant.cpp"]
    sources += [ROOT / "csrc/common/table.cpp"]
    objects = compile_all(sources, [*FLAGS, f"-I{embedded_sources()}"])
    flags = ["-shared", "-Wl,-Bsymbolic", MLX / "lib/libmlx.so"]
    return ctypes.CDLL(str(link(objects, flags)))


def embedded_sources():
    """Makes a folder with the header that CMake generates, from the extension's own text."""
    program = _core.gpu_variants()[0].metal_source().split("\n", MACROS)[-1]
    program = re.sub(r"(?s)device char\* inputs.*& params \S+\]\]", "BUFFERS_AND_PARAMS", program)
    header = f"""namespace embedded {{
        constexpr auto metal_program = R"source({program})source";
        constexpr auto cuda_program = "", cuda_entry = "";
    }}"""

    def make(folder):
        folder.mkdir(exist_ok=True)
        (folder / "embedded_sources.h").write_text(header)

    return cached(header, make)


@contextmanager
def running(command, thread_limit=1024, compiler_error=""):
    """Sends the CPU's launches to that device for a block. It must end without a complaint."""
    launcher, emulate_gpu = _launcher(), ctypes.CDLL(_core.__file__).mlx_losses_emulate_gpu
    with tempfile.TemporaryFile("w+") as complaints:
        device = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        )
        pipes = device.stdin.fileno(), device.stdout.fileno()
        launcher.connect_device(*pipes, thread_limit, compiler_error.encode())
        emulate_gpu(launcher.launch_emulated)
        try:
            with mx.stream(mx.cpu):
                yield
        finally:
            emulate_gpu(None)
            device.communicate()
            complaints.seek(0)
            assert device.returncode == 0, complaints.read(4000)
