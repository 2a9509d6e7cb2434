"""Compiles the CUDA form of the kernels with NVRTC, as MLX does, and needs no GPU for it."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest
from conftest import HAS_GPU
from toolchain import (
    ROOT,
    cached,
    linux_only,
    mlx_back_end,
    run,
    run_with_mlx,
)

from mlx_losses import _core

pytestmark = linux_only

REGISTERS_PER_BLOCK = 65536
VARIANTS = {variant.name(): variant for variant in _core.gpu_variants()}
# By CUDA's major version: NVRTC's folder and the runtime's, under the `nvidia` package.
TOOLKITS = {12: ("cuda_nvrtc", "cuda_runtime"), 13: ("cu13", "cu13")}
# MLX puts the first before every kernel. It keeps them in its library, known here by a phrase.
MLX_HEADERS = {
    "utils.cuh": b"// CUDA kernel utils",
    "complex.cuh": b"#define LIBCUDACXX_ENABLE_SIMPLIFIED_COMPLEX_OPERATIONS",
    "config.h": b"#define MAX_NDIM",
}


def mlx_for_cuda(major):
    return mlx_back_end(f"mlx-cuda-{major}", f"manylinux_2_35_{platform.machine()}")


@cache
def mlx_headers(major):
    """A folder with the headers that MLX hands to NVRTC."""
    library = mlx_for_cuda(major) / "lib/libmlx.so"

    def make(folder):
        data, headers = library.read_bytes(), folder / "mlx/backend/cuda/device"
        headers.mkdir(parents=True, exist_ok=True)
        for name, phrase in MLX_HEADERS.items():
            place = data.index(phrase)
            start, end = data.rindex(b"// Copyright", 0, place), data.index(b"\0", place)
            (headers / name).write_bytes(data[start:end])

    return cached((library, MLX_HEADERS), make)


def whole_source(variant):
    """The wrapping that `mx.fast.cuda_kernel` gives a header and a body."""
    arguments = "".join(f"const uint8_t* {name}, " for name in variant.cuda_arguments())
    return f"""
        #include "mlx/backend/cuda/device/utils.cuh"
        #include <cooperative_groups.h>
        {variant.cuda_header()}
        namespace mlx::core::cu {{
        namespace cg = cooperative_groups;
        __global__ void kernel({arguments} uint8_t* unused) {{
        {variant.cuda_body()}
        }}
        }}
    """


def nvrtc_log(source, major):
    """Of a compilation that succeeded, with the headers that a user of that CUDA has."""
    import nvidia

    compiler, runtime = (Path(nvidia.__path__[0], name) for name in TOOLKITS[major])
    for builtins in compiler.glob("lib/libnvrtc-builtins.so*"):
        ctypes.CDLL(builtins)
    nvrtc = ctypes.CDLL(compiler / f"lib/libnvrtc.so.{major}")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [
        "--device-as-default-execution-space",
        "--gpu-architecture=sm_90a",
        "--ptxas-options=-v",
    ]
    folders = [mlx_headers(major), mlx_for_cuda(major) / "include/cccl", runtime / "include"]
    options += [f"-I{folder}" for folder in folders]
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


@pytest.mark.parametrize("major", TOOLKITS)
@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if is_compiled(v)])
def test_variant_compiles_and_fits_in_registers(name, major):
    variant = VARIANTS[name]
    log = nvrtc_log(whole_source(variant), major)
    assert "warning" not in log
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    assert registers * variant.cuda_thread_limit() <= REGISTERS_PER_BLOCK
    if variant.kernel == "cross_entropy":
        assert " 0 bytes stack frame" in log


@pytest.mark.parametrize("major", TOOLKITS)
def test_mlx_for_cuda_exports_every_symbol_that_we_use(major):
    def names(path, *options):
        return {line.split()[-1] for line in run("nm", "-D", *options, path).splitlines()}

    library = mlx_for_cuda(major) / "lib/libmlx.so"
    needed = {name for name in names(_core.__file__, "--undefined-only") if "3mlx4core" in name}
    assert any("2cu14CommandEncoder" in name for name in needed)
    assert needed - names(library, "--defined-only") == set()


WAITER = """
#include <iostream>
#include "mlx/mlx.h"
#include "csrc/launch.h"
#include "csrc/scheduler.h"
void mlx_losses::when_done(mx::Stream stream, std::function<void()> task) {
  gpu::when_done(stream, task);
}
int main() {
  using namespace mlx::core;
  try {
    mlx_losses::hold_until_done(Stream(0, Device::gpu), {});
  } catch (const std::runtime_error& error) {
    std::cout << error.what();
  }
  eval(arange(3)); // It would wait for ever for tasks that the failed hold had claimed.
}
"""


@pytest.mark.skipif(HAS_GPU, reason="needs an MLX without the encoder, as its CPU build is")
def test_an_mlx_that_hides_its_encoder_is_named():
    sources = ROOT / "csrc/gpu/cuda_launcher.cpp", ROOT / "csrc/scheduler.cpp"
    assert "Install MLX 0.32.4 or later" in run_with_mlx(WAITER, *sources)
