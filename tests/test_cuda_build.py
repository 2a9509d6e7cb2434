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

REGISTERS_PER_BLOCK = 65536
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


def is_compiled(variant):
    """Every kernel in its lean form, the largest ones in the other too, and every type."""
    if variant.input_type != mx.bfloat16:
        return variant.kernel == "cross_entropy" and variant.lean
    is_wanted = variant.lean or variant.kernel in ("cross_entropy", "js_logits")
    return is_wanted and variant.target_type in (mx.bfloat16, mx.int64)


@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if is_compiled(v)])
def test_variant_compiles_and_fits_in_registers(name):
    variant = VARIANTS[name]
    log = nvrtc_log(whole_source(variant))
    assert "warning" not in log
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    assert registers * variant.cuda_thread_limit() <= REGISTERS_PER_BLOCK
    if variant.kernel == "cross_entropy":
        assert " 0 bytes stack frame" in log


def test_mlx_for_cuda_exports_every_symbol_that_we_use():
    def names(path, *options):
        return {line.split()[-1] for line in run("nm", "-D", *options, path).splitlines()}

    wheel = mlx_back_end("mlx-cuda-12", f"manylinux_2_35_{platform.machine()}")
    library = wheel / "lib/libmlx.so"
    needed = {name for name in names(_core.__file__, "--undefined-only") if "3mlx4core" in name}
    assert any("2cu14CommandEncoder" in name for name in needed)
    assert needed - names(library, "--defined-only") == set()
