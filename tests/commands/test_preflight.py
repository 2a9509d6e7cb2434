"""On a GPU, a command checks the kernels that it will use before it trains."""

import pytest

from mlx_losses._commands import lora, machine
from mlx_losses._commands.check import kernels

from support import emulator, tiny_models
from support.commands import completions, metrics, write_records
from support.skips import linux_only

FLAGS = "--model student --data data.jsonl --train --iters 2 --num-layers 1"


@pytest.fixture
def here(here, monkeypatch):
    write_records(here / "data.jsonl", completions([(3, 9), (8, 2)]))
    monkeypatch.chdir(here)
    return here


@pytest.fixture
def checked_cases(monkeypatch):
    """Has the command take this machine for one with a GPU, and lists what it checks there."""
    cases, check_case = [], kernels.check_case
    monkeypatch.setattr(machine, "uses_gpu", lambda: True)
    monkeypatch.setattr(kernels, "check_case", lambda c, n: cases.append(c) or check_case(c, n))
    return cases


@pytest.mark.parametrize(
    "flags, names",
    [
        ("", {"cross_entropy_float32_fast"}),
        ("--teacher capped", {"cross_entropy_float32_fast", "kl_logits_float32_float32"}),
    ],
)
def test_it_checks_those_kernels(here, request, flags, names):
    lora.main(f"{FLAGS} {flags} --adapter-path unchecked".split())
    cases = request.getfixturevalue("checked_cases")
    lora.main(f"{FLAGS} {flags}".split())
    assert metrics(here / "adapters") == metrics(here / "unchecked")
    assert {case.variant.name().removeprefix("mlx_losses_") for case in cases} == names
    assert {case.shape[1] for case in cases} == {tiny_models.VOCABULARY}


def test_the_reference_needs_no_check(here, checked_cases, monkeypatch):
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    lora.main(FLAGS.split())
    assert metrics(here / "adapters") and not checked_cases


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    "fault, compiler_error, phrase",
    [
        ("buffer(10)", "", "The kernel mlx_losses_cross_entropy_float32_fast is wrong"),
        ("buffer(8)", "error: no such thing", "no such thing"),
    ],
    ids=["wrong", "does not compile"],
)
def test_a_bad_kernel_stops_it(here, checked_cases, fault, compiler_error, phrase):
    device = emulator.gpu(
        None, "mlx_losses_cross_entropy_float32", lambda s: s.replace("buffer(8)", fault)
    )
    with (
        emulator.running(device, compiler_error=compiler_error),
        pytest.raises(SystemExit, match=rf"(?s){phrase}.*MLX_LOSSES_REFERENCE=1"),
    ):
        lora.main(FLAGS.split())
    assert not (here / "adapters").exists()
