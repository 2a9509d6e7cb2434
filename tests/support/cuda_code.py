"""Compiles the CUDA form of a kernel with NVRTC, as MLX does. It needs no GPU."""

import ctypes
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support.compiler import cached
from support.wheels import mlx_back_end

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
    arguments = []
    for name in variant.cuda_inputs():
        arguments.append(f"const uint8_t* {name}")
        if f"{name}_strides" in variant.cuda_body():
            arguments.append(f"const __grid_constant__ Strides {name}_strides")
    arguments += [f"uint8_t* {name}" for name in variant.cuda_outputs()]
    return f"""
        #include "mlx/backend/cuda/device/utils.cuh"
        #include <cooperative_groups.h>
        {variant.cuda_header()}
        namespace mlx::core::cu {{
        namespace cg = cooperative_groups;
        __global__ void kernel({", ".join(arguments)}) {{
        {variant.cuda_body()}
        }}
        }}
    """


def toolkit_folder(name):
    import nvidia

    return Path(nvidia.__path__[0], name)


@dataclass
class Compiled:
    log: str
    cubin: bytes

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.log)[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes stack frame", self.log)[1])


@cache
def compile_for_sm_90a(source, major):
    """Compiles with the headers that a user of that CUDA has."""
    compiler, runtime = map(toolkit_folder, TOOLKITS[major])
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

    def get(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    log = get("ProgramLog").decode()
    assert status == 0, log
    cubin = get("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return Compiled(log, cubin)
