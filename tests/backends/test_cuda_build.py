"""Compiles the CUDA form of the kernels with NVRTC, as MLX does, and needs no GPU for it."""

import mlx.core as mx
import pytest

from mlx_losses import _core

from support import ROOT
from support.back_ends import HAS_GPU
from support.compiler import run_with_mlx
from support.cuda_code import TOOLKITS, compile_for_sm_90a, mlx_for_cuda, whole_source
from support.emulator import embedded_sources
from support.instructions import count_kernel
from support.processes import run
from support.skips import linux_only

pytestmark = [linux_only, pytest.mark.slow]

VARIANTS = {variant.name(): variant for variant in _core.gpu_variants()}


def is_compiled(variant):
    """Picks every kernel's fast path, the largest ones' general path, and every type."""
    if variant.input_type != mx.bfloat16:
        return variant.kernel == "cross_entropy" and variant.is_fast_path
    is_wanted = variant.is_fast_path or variant.kernel in ("cross_entropy", "js_logits")
    return is_wanted and (variant.target_type or mx.bfloat16) == mx.bfloat16


@pytest.mark.parametrize("major", TOOLKITS)
@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if is_compiled(v)])
def test_variant_compiles_and_spills_nothing(name, major):
    compiled = compile_for_sm_90a(whole_source(VARIANTS[name]), major)
    assert "warning" not in compiled.log
    assert compiled.spilled_bytes == 0
    assert compiled.registers * VARIANTS[name].cuda_thread_limit() <= 65536


def test_the_launch_bounds_limit_the_registers():
    """Without them, a block could need more registers than it can have."""
    source = whole_source(VARIANTS["mlx_losses_kl_logits_bfloat16_bfloat16_fast"])
    tighter = source.replace("LOSS_THREADS 512", "LOSS_THREADS 1024")
    bounded, free = (compile_for_sm_90a(text, 12).registers for text in (tighter, source))
    assert bounded <= 65536 // 1024 < free


@pytest.mark.parametrize(
    "name, most",
    [
        ("cross-entropy", 19),
        ("cross-entropy, softcap", 64),
        ("KL from logits", 39),
        ("JS from logits", 110),
    ],
)
def test_instructions_per_element(name, most):
    _, counts = count_kernel(name)
    assert most / 2 < sum(counts.per_element) <= most
    assert counts.loads_in_flight == 4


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


@pytest.mark.skipif(HAS_GPU, reason="stands in for the symbols of MLX's CUDA build")
def test_a_launch_is_one_kernel_for_each_stage_and_builds_its_text_once():
    """Runs the launcher against a stand-in for MLX's CUDA kernels, which prints each launch."""
    names = ["backend/cuda/launcher.cpp", "mlx_internals/cuda.cpp", "backend/geometry.cpp"]
    names += ["backend/variant.cpp", "common/table.cpp"]
    sources = [ROOT / "tests/support/cuda_stand_in.cpp", *(ROOT / "csrc" / name for name in names)]
    assert run_with_mlx(*sources, flags=[f"-I{embedded_sources()}"]).splitlines() == [
        "text of mlx_losses_cross_entropy_float32_fast",
        "1024 blocks, 1000 rows, stage 0; allocates result inputs_grad; reuses",
        "1024 blocks, 1001 rows, stage 0; allocates result; reuses inputs_grad",
        "text of mlx_losses_cross_entropy_float32",
        "17 blocks, 1 rows, stage 0; allocates result inputs_grad partials; reuses",
        "17 blocks, 1 rows, stage 1; allocates; reuses result inputs_grad partials",
        "17 blocks, 1 rows, stage 2; allocates; reuses result inputs_grad partials",
    ]
