"""Compiles the CUDA form of the kernels with NVRTC, as MLX does, and needs no GPU for it."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest
from toolchain import linux_only, mlx_back_end, run

from mlx_losses import _core

pytestmark = linux_only

# What lets the launcher's 512 threads fit in a block's 65,536 registers.
MAX_REGISTERS = 128
VARIANTS = {variant.name(): variant for variant in _core.gpu_variants()}


@cache
def toolkit():
    import nvidia

    return Path(nvidia.__path__[0], "cu13")


def whole_source(variant):
    """The wrapping that `mx.fast.cuda_kernel` gives a header and a body."""
    arguments = "".join(f"const uint8_t* {name}, " for name in variant.cuda_arguments())
    return f"""
        #include <cooperative_groups.h>
        {variant.cuda_header()}
        namespace mlx::core::cu {{
        using cuda::std::uint8_t;
        __global__ void kernel({arguments} uint8_t* unused) {{
        {variant.cuda_body()}
        }}
        }}
    """


def nvrtc_log(source):
    """Of a compilation that succeeded."""
    for builtins in toolkit().glob("lib/libnvrtc-builtins.so*"):
        ctypes.CDLL(builtins)
    nvrtc, program, size = (
        ctypes.CDLL(toolkit() / "lib/libnvrtc.so.13"),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    options = [
        "--device-as-default-execution-space",
        "--gpu-architecture=sm_90a",
        "--ptxas-options=-v",
    ]
    options += [f"-I{toolkit() / 'include'}", f"-I{toolkit() / 'include/cccl'}"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"loss.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


# Mixed types add no code that these lack.
@pytest.mark.parametrize(
    "name", [n for n, v in VARIANTS.items() if v.target_type in (v.input_type, mx.int64)]
)
def test_variant_compiles_and_fits_in_registers(name):
    log = nvrtc_log(whole_source(VARIANTS[name]))
    assert "warning" not in log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= MAX_REGISTERS
    assert " 0 bytes stack frame" in log


def test_mlx_for_cuda_exports_every_symbol_that_we_use():
    def names(path, *options):
        return {line.split()[-1] for line in run("nm", "-D", *options, path).splitlines()}

    wheel = mlx_back_end("mlx-cuda-12", f"manylinux_2_35_{platform.machine()}")
    library = wheel / "lib/libmlx.so"
    needed = {name for name in names(_core.__file__, "--undefined-only") if "3mlx4core" in name}
    assert any("2cu14CommandEncoder" in name for name in needed)
    assert needed - names(library, "--defined-only") == set()
