"""Compiles the CUDA form of the kernels with NVRTC, as MLX does, and needs no GPU for it."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_losses import _core

from support import ROOT
from support.back_ends import HAS_GPU
from support.compiler import cached, run_with_mlx
from support.processes import run
from support.skips import linux_only
from support.wheels import mlx_back_end

pytestmark = [linux_only, pytest.mark.slow]

# The bytes of registers that a fast path may spill to memory. Any other variant must spill none.
MOST_SPILLED = {
    "cross_entropy_shard": 16,
    "soft_cross_entropy": 48,
    "kl_probs": 24,
    "kl_probs_elementwise": 32,
    "kl_logits_and_probs": 160,
    "kl_logits": 32,
    "js_logits": 192,
    "compare": 24,
}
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
    """Makes a folder with the headers that MLX hands to NVRTC."""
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
    """Wraps a header and a body as `mx.fast.cuda_kernel` does."""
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
    """Compiles with the headers that a user of that CUDA has, and returns the log."""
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
    """Picks every kernel's fast path, the largest ones' general path, and every type."""
    if variant.input_type != mx.bfloat16:
        return variant.kernel == "cross_entropy" and variant.is_fast_path
    is_wanted = variant.is_fast_path or variant.kernel in ("cross_entropy", "js_logits")
    return is_wanted and (variant.target_type or mx.bfloat16) == mx.bfloat16


@pytest.mark.parametrize("major", TOOLKITS)
@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if is_compiled(v)])
def test_variant_compiles_and_spills_little(name, major):
    variant = VARIANTS[name]
    log = nvrtc_log(whole_source(variant), major)
    assert "warning" not in log
    allowed = MOST_SPILLED.get(variant.kernel, 0) if variant.is_fast_path else 0
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= allowed


def test_the_launch_bounds_limit_the_registers():
    """Without them, a block of 1,024 threads would need more registers than it can have."""
    source = whole_source(VARIANTS["mlx_losses_js_logits_bfloat16_bfloat16_fast"])
    unbounded = source.replace("__launch_bounds__(LOSS_THREADS)", "")
    logs = [nvrtc_log(text, 12) for text in (source, unbounded)]
    bounded, free = (int(re.search(r"Used (\d+) registers", log)[1]) for log in logs)
    assert bounded <= 65536 // 1024 < free


@pytest.mark.parametrize("major", TOOLKITS)
def test_mlx_for_cuda_exports_our_symbols(major):
    def names(path, *options):
        return {line.split()[-1] for line in run("nm", "-D", *options, path).splitlines()}

    library = mlx_for_cuda(major) / "lib/libmlx.so"
    needed = {name for name in names(_core.__file__, "--undefined-only") if "3mlx4core" in name}
    assert any("2cu14CommandEncoder" in name for name in needed)
    assert needed - names(library, "--defined-only") == set()


WAITER = """
#include <iostream>
#include "mlx/mlx.h"
#include "csrc/backend/launch.h"
int main() {
  using namespace mlx::core;
  try {
    mlx_losses::hold_until_done(Stream(0, Device::gpu), {}, mlx_losses::gpu::when_done);
  } catch (const std::runtime_error& error) {
    std::cout << error.what();
  }
  eval(arange(3)); // It would wait for ever for tasks that the failed hold had claimed.
}
"""


@pytest.mark.skipif(HAS_GPU, reason="needs an MLX without the encoder, as its CPU build is")
def test_an_mlx_that_hides_its_encoder_is_named():
    names = "backend/cuda/launcher.cpp", "mlx_internals/cuda.cpp", "mlx_internals/scheduler.cpp"
    sources = [ROOT / "csrc" / name for name in names]
    assert "Install MLX 0.32.4 or later" in run_with_mlx(WAITER, *sources)
