import ctypes
import ctypes.util
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass

# As the manual advises on Linux. It must come before MLX.
if OPENBLAS := sys.platform == "linux" and ctypes.util.find_library("openblas"):
    ctypes.CDLL(OPENBLAS, ctypes.RTLD_GLOBAL)
# An M5 and CUDA would multiply float32 with fewer digits than the tests ask for.
os.environ["MLX_ENABLE_TF32"] = "0"

import emulator
import hypothesis
import mlx.core as mx
import pytest
from toolchain import set_fusion

from mlx_losses import _core
from mlx_losses._commands import measure
from mlx_losses._linear import matrix

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# The environment of a child process that multiplies large matrices.
FAST_MATMUL = os.environ | ({"LD_PRELOAD": OPENBLAS} if OPENBLAS else {})
HAS_GPU = mx.default_device() == mx.gpu
DEVICES = ["cpu", *(["gpu"] if HAS_GPU else [])]
# A Mac has the real things.
EMULATED = (
    {"emulated-metal": emulator.gpu, "emulated-neon": emulator.arm_cpu}
    if sys.platform == "linux"
    else {}
)
KERNELS = [*_core.instruction_sets(), *EMULATED, *DEVICES[1:]]
FORMULAS = [f"reference-{device}" for device in DEVICES]


@dataclass
class BackEnd:
    name: str

    @property
    def has_kernels(self):
        return self.name not in FORMULAS

    def assert_ran(self, *, loss_only=0, with_gradients=0):
        """Kernels since the last call. The reference must have run none."""
        expected = (loss_only, with_gradients) if self.has_kernels else (0, 0)
        assert _core.take_kernel_counts()[:2] == expected


def _use_device(device):
    """On the CPU, `mx.compile` runs a C++ compiler for a second per fused op. So there it makes
    all its other passes in every test, and fuses only in those that ask for `fusion`."""
    mx.set_default_device(device)
    set_fusion(device == mx.gpu)


def _use(name, monkeypatch):
    if name in FORMULAS:
        monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    elif name in _core.instruction_sets():
        _core.use_instruction_set(name)
    _use_device(mx.gpu if name.endswith("gpu") else mx.cpu)
    with emulator.running(EMULATED[name]()) if name in EMULATED else nullcontext():
        yield BackEnd(name)


@pytest.fixture
def fusion(device):
    set_fusion(True)


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    _use_device(mx.gpu if HAS_GPU else mx.cpu)
    monkeypatch.delenv("MLX_LOSSES_REFERENCE", raising=False)
    mx.random.seed(0)
    _core.take_kernel_counts()
    yield
    _core.use_instruction_set(_core.instruction_sets()[0])
    mx.set_default_device(mx.gpu if HAS_GPU else mx.cpu)


@pytest.fixture(params=KERNELS + FORMULAS)
def back_end(request, monkeypatch):
    """Every way to compute a loss on this machine."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Each device's default kernels."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=DEVICES + FORMULAS)
def device_or_reference(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture
def cpu():
    _use_device(mx.cpu)


@pytest.fixture
def converting(cpu, monkeypatch):
    """In three tiles, although the tests' heads are too small to gain by it."""
    monkeypatch.setattr(matrix, "_has_fast_blas", lambda: True)
    monkeypatch.setattr(matrix, "_FEWEST_TOKENS_TO_CONVERT", 1)
    monkeypatch.setattr(matrix.Matrix, "_tile_classes", lambda *_: 40)


@pytest.fixture
def no_buffer_cache():
    with measure.no_buffer_cache():
        yield


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    yield from _use(request.param, monkeypatch)
