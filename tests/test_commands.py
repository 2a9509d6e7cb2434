import dataclasses
import json
import subprocess
import sys

import mlx.core as mx
import pytest
from conftest import DEVICES
from toolchain import run

from mlx_losses._commands import bench, check


def test_check_passes_for_every_kernel_and_device(tmp_path):
    report = run(sys.executable, "-m", "mlx_losses", "check", cwd=tmp_path)
    passed = [line.split()[:2] for line in report.splitlines() if line.endswith(" ok")]
    assert passed == [[device, kernel] for device in DEVICES for kernel in check.kernels()]
    assert mx.__version__ in report


@pytest.mark.parametrize(
    "result, line",
    [(check.Result(1.5, True), "error 1.5"), (check.Result(0, False), "runs differ")],
)
def test_check_reports_a_failure(monkeypatch, capsys, result, line):
    monkeypatch.setattr(check, "check_case", lambda *_: result)
    assert check.main() == 1
    report = capsys.readouterr().out
    assert line in report
    assert "MLX_LOSSES_REFERENCE=1" in report


@pytest.fixture
def small_cases(monkeypatch):
    cases = [dataclasses.replace(case, shape=(32, 8000)) for case in bench.CASES]
    monkeypatch.setattr(bench, "CASES", cases)
    monkeypatch.setattr(mx, "set_cache_limit", lambda _: None)
    monkeypatch.setattr(mx, "compile", lambda function: function)
    return cases


def test_bench_reports_each_case(small_cases, tmp_path, capsys):
    assert bench.main(tmp_path / "figures.json") == 0
    report = json.loads((tmp_path / "figures.json").read_text())
    assert [figures["loss"] for figures in report["results"]] == [case.name for case in small_cases]
    for figures in report["results"]:
        assert 0 <= figures["beyond_gradient"] < figures["stock_beyond_gradient"]
        assert figures["in_all_when_donated"] < 0.1
    assert report["machine"]["cpu"] in capsys.readouterr().out


def test_bench_does_not_time_a_wrong_result(small_cases):
    case = small_cases[0]

    def wrong(logits, targets):
        return case.ours(logits, targets) * (1 if logits.dtype == mx.float64 else 1.001)

    with pytest.raises(SystemExit, match="disagrees with float64"):
        bench.run(dataclasses.replace(case, ours=wrong))


def test_bench_refuses_a_path_it_cannot_write(tmp_path):
    command = [sys.executable, "-m", "mlx_losses", "bench", "--json", "no/such/folder.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "a folder that exists" in done.stderr
