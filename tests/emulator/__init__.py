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
from metal_rules import as_cpp, kernel_parameters
from toolchain import MLX, ROOT, ZIG, cached, compile_all, link, need

from mlx_losses import _core

HERE = Path(__file__).parent
# More inlining would only slow the compiler down.
FLAGS = ["-O1", "-fno-inline-functions-called-once", "--param=max-inline-insns-single=15"]
FLAGS += ["-Wno-unknown-pragmas", f"-I{HERE / 'include'}"]
MACROS = 4  # The lines that name a variant.
SANITIZERS = {
    None: [],
    "address and undefined": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}


def _argument(parameter):
    """What Metal would pass, going by the parameter's attribute alone."""
    if parameter.attribute == "buffer" and parameter.type.endswith("&"):
        return f"arguments.bytes<{parameter.type[:-1]}>({parameter.index})"
    return {
        "buffer": f"arguments.buffer({parameter.index})",
        "threadgroup": "emulator::threadgroup_argument()",
        "threadgroup_position_in_grid": "uint3{at.group_x, at.group_y, 0}",
        "thread_position_in_threadgroup": "uint3{at.in_group, 0, 0}",
    }[parameter.attribute]


def _split(source):
    """The variant's macros, the text that uses none but LOSS_LEAN, and the rest."""
    *macros, text = source.split("\n", MACROS)
    common, marker, own = text.partition("using loss_int64")
    assert set(re.findall(r"LOSS_[A-Z]+", common)) == {"LOSS_LEAN"}
    return [m for m in macros if "LOSS_LEAN" not in m], common, marker + own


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
    """


@cache
def gpu(sanitizer=None, only=None, edit=str):
    """The command of a device with every variant or `only` one, its text passed through `edit`.

    To compile in good time, the variants share their common text, and LOSS_LEAN is a variable.
    """
    variants = [v for v in _core.gpu_variants() if not v.lean and only in (None, v.name())]
    files = []
    for some in filter(None, (variants[::2], variants[1::2])):
        sources = {variant.name(): edit(variant.metal_source()) for variant in some}
        (common,) = {_split(source)[1] for source in sources.values()}
        head = f'#include "tests/emulator/gpu.h"\n#define LOSS_LEAN emulator::lean\n{common}}}'
        files.append(head + "".join(starmap(_registration, sources.items())))
    objects = compile_all([*files, HERE / "gpu.cpp"], FLAGS + SANITIZERS[sanitizer])
    objects += compile_all([HERE / "threadgroup.cpp"], ["-O2", "-fcf-protection=none"])
    # TSan cannot start in every randomized address space.
    prefix = ["setarch", "-R"] if sanitizer else []
    return [*prefix, link(objects, SANITIZERS[sanitizer])]


@cache
def arm_cpu():
    """The command of a device that runs the NEON kernels, built by Clang as on a Mac."""
    gcc = ["aarch64-linux-gnu-g++"]
    need("qemu-aarch64", *gcc)
    clang = [*ZIG, "c++", "-target", "aarch64-linux-gnu"]
    flags = ["-O1", "-ffp-contract=fast", "-DFIND_KERNEL=find_kernel_baseline"]
    objects = compile_all([ROOT / "csrc/cpu/kernels.cpp"], flags, clang)
    # To link, Zig would first spend minutes building a C++ library.
    objects += compile_all([HERE / "foreign_cpu.cpp"], ["-O2"], gcc)
    return ["qemu-aarch64", link(objects, ["-static"], gcc)]


@cache
def _launcher():
    sources = [HERE / "encoder.cpp", ROOT / "csrc/gpu/metal_launcher.cpp"]
    # The rest of what it calls comes from the extension's own sources.
    sources += [ROOT / "csrc/plan.cpp", ROOT / "csrc/gpu/source.cpp"]
    objects = compile_all(sources, [*FLAGS, f"-I{_embedded_sources()}"])
    flags = ["-shared", "-Wl,-Bsymbolic", MLX / "lib/libmlx.so"]
    return ctypes.CDLL(str(link(objects, flags)))


def _embedded_sources():
    """A folder with the header that CMake generates, here from the extension's own text."""
    program = _core.gpu_variants()[0].metal_source().split("\n", MACROS)[-1]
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
    """Within this block, CPU streams launch on that device. It must end without a complaint."""
    launcher = _launcher()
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
        _core.replace_cpu(ctypes.cast(launcher.launch_emulated, ctypes.c_void_p).value)
        try:
            with mx.stream(mx.cpu):
                yield
        finally:
            _core.replace_cpu(0)
            device.communicate()
            complaints.seek(0)
            assert device.returncode == 0, complaints.read(4000)
