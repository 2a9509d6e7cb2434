"""Imports torchaudio, whose wheel for Linux is linked to two libraries of PyTorch for CUDA."""

import ctypes
import sys
from functools import cache

from support.compiler import compile_all, link
from support.skips import need_module

# Its code for the CPU calls none of these.
CUDA_FUNCTIONS = [
    "aoti_torch_get_current_cuda_stream",
    "torch_c10_cuda_check_msg",
    "torch_c10_cuda_free_error_msg",
    "torch_cuda_stream_synchronize",
    "torch_get_cuda_stream_from_pool",
    "torch_set_current_cuda_stream",
]


@cache
def torchaudio():
    """Beside a PyTorch for the CPU alone, this loads stand-ins for those libraries first."""
    if sys.platform == "linux" and not need_module("torch").version.cuda:
        source = "".join(f'extern "C" void {f}() {{ __builtin_trap(); }}' for f in CUDA_FUNCTIONS)
        objects = compile_all([source], ["-fPIC"])
        for name in ("libc10_cuda.so", "libtorch_cuda.so"):
            ctypes.CDLL(link(objects, ["-shared", f"-Wl,-soname,{name}"]), ctypes.RTLD_GLOBAL)
    return need_module("torchaudio").functional
