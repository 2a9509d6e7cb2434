"""`python -m mlx_losses lora` trains the adapters that `mlx_lm.lora` trains."""

import json
import re
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm import lora as stock
from mlx_lm.models import llama
from mlx_lm.tuner.callbacks import TrainingCallback

from mlx_losses import _core
from mlx_losses._chunked.matmul import MatmulRunner
from mlx_losses._commands import lora, machine
from mlx_losses._commands.check import kernels
from mlx_losses._lm.checkpoint import Checkpoint

from support import ROOT, emulator, tiny_models
from support.processes import UNCOMPILED, launch_two, run
from support.skips import linux_only
from support.trees import assert_same_trees

FLAGS = "--train --iters 4 --batch-size 2 --num-layers 1 --optimizer sgd --learning-rate 0.01"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("lora"), np.random.default_rng(0)
    tiny_models.save(folder / "student", "llama")
    tiny_models.save(folder / "teacher", "qwen3")
    tiny_models.save(folder / "capped", "gemma2")
    tiny_models.save(folder / "padded", "llama", vocab_size=128)
    tiny_models.save(folder / "narrow", "llama", vocab_size=64)
    tiny_models.save(folder / "stranger", "llama", words=range(95, -1, -1))
    for name in ("train", "valid", "test"):
        texts = [" ".join(map(str, random.integers(2, 96, 12))) for _ in range(4)]
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return folder


def arguments(folder, adapters, flags):
    paths = ["--model", folder / "student", "--data", folder, "--adapter-path", adapters]
    return [*map(str, paths), *flags.split()]


class Log(TrainingCallback):
    def __init__(self):
        self.training, self.validation = [], []

    def on_train_loss_report(self, info):
        self.training.append(info["train_loss"])

    def on_val_loss_report(self, info):
        self.validation.append(info["val_loss"])


@pytest.fixture
def command(folder, tmp_path, monkeypatch, capsys):
    """Runs ours or mlx-lm's in this process."""
    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)

    def run_it(name, flags, is_stock=False, has_kernels=True):
        log, words = Log(), arguments(folder, tmp_path / name, flags)
        monkeypatch.setattr(stock, "get_reporting_callbacks", lambda *_, **__: log)
        monkeypatch.setattr(sys, "argv", ["lora", *words])
        _core.take_kernel_counts()
        stock.main() if is_stock else lora.main(words)
        assert (sum(_core.take_kernel_counts()) > 0) == (has_kernels and not is_stock)
        log.output = "".join(capsys.readouterr())
        log.test = re.findall(r"Test loss (\d+\.\d+)", log.output)
        log.adapters = mx.load(str(tmp_path / name / "adapters.safetensors"))
        return log

    return run_it


def assert_same_adapters(got, want):
    assert_same_trees(dict(sorted(got.items())), dict(sorted(want.items())), 1e-4)
    assert all(array.any() for array in got.values())


@pytest.mark.parametrize(
    "flags", ["--grad-checkpoint --grad-accumulation-steps 2", "--fine-tune-type dora"]
)
def test_it_follows_stock_mlx_lm(command, folder, tmp_path, flags):
    flags = f"{FLAGS} --test --steps-per-report 1 {flags}"
    ours, theirs = (
        command("ours", f"{flags} --train-on-pad"),
        command("theirs", flags, is_stock=True),
    )
    assert len(ours.training) == 4
    assert ours.training + ours.validation == pytest.approx(
        theirs.training + theirs.validation, 1e-5
    )
    assert ours.test == theirs.test != []
    assert_same_adapters(ours.adapters, theirs.adapters)
    assert command("ours", "--test --train-on-pad").test == ours.test
    model, _ = mlx_lm.load(str(folder / "student"), adapter_path=str(tmp_path / "ours"))
    name, adapter = next(item for item in ours.adapters.items() if "q_proj.lora_b" in item[0])
    assert mx.array_equal(model.layers[1].self_attn.q_proj.lora_b, adapter), name


def test_masked_prompts_are_skipped_with_no_flag(command, tmp_path, monkeypatch):
    random, multiplied, forward = np.random.default_rng(0), [], MatmulRunner.forward
    for name in ("train", "valid"):
        texts = [[" ".join(map(str, random.integers(2, 96, n))) for n in (26, 2)] for _ in range(4)]
        lines = [json.dumps({"prompt": f"{a} ", "completion": b}) + "\n" for a, b in texts]
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    monkeypatch.setattr(
        MatmulRunner, "forward", lambda m, h: multiplied.append(len(h)) or forward(m, h)
    )
    flags = f"{FLAGS} --mask-prompt --steps-per-report 1 --data {tmp_path}"
    ours, theirs = (
        command("ours", f"{flags} --train-on-pad"),
        command("theirs", flags, is_stock=True),
    )
    assert ours.training + ours.validation == pytest.approx(
        theirs.training + theirs.validation, 1e-5
    )
    assert_same_adapters(ours.adapters, theirs.adapters)
    assert max(multiplied) <= 2 * 32 // 4


def test_options_shape_the_training_but_not_the_validation(command, folder, tmp_path):
    options = {"teacher": str(folder / "teacher"), "distill_weight": 0.9, "temperature": 2}
    options |= {"label_smoothing": 0.1, "z_loss": 0.01, "chunk_size": 5}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    (tmp_path / "config.yaml").write_text(json.dumps(options))
    plain, by_flags = command("plain", FLAGS), command("flags", f"{FLAGS} {flags}")
    by_file = command("file", f"{FLAGS} --config {tmp_path / 'config.yaml'}")
    assert by_flags.validation[0] == pytest.approx(plain.validation[0], 1e-5)
    assert by_file.training == by_flags.training != pytest.approx(plain.training, 0.1)
    assert command("pad", f"{FLAGS} --train-on-pad").validation[0] != plain.validation[0]


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--temperature 2", "needs a teacher"),
        ("--label-smoothing 1", "label_smoothing must be in"),
        ("--divergence js", "needs a teacher"),
        ("--teacher {}/stranger", "the token '95' has id 0 in one and 95 in the other"),
        ("--teacher {}/narrow", "only 64 classes, so it cannot read all 96 tokens"),
        ("--teacher {}/no/such/folder", "no/such/folder is no folder, and no Hugging Face repo"),
        ("--teacher {}", "is no model"),
        ("--teacher-cache {}/new", "is empty. Pass --teacher"),
    ],
)
def test_a_bad_option_ends_with_one_line_and_no_file(command, folder, tmp_path, flags, phrase):
    with pytest.raises(SystemExit, match=rf"^\[lora\] .*{phrase}.*$"):
        command("bad", f"{FLAGS} {flags.format(folder)}")
    assert not (tmp_path / "bad").exists()


def test_a_config_for_stock_mlx_lm_runs_and_unread_keys_are_named(command, tmp_path):
    config = {"temperature": 0.7, "z_los": 1, "label_smoothing": 0.1, "text_feature": "text"}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    output = command("ours", f"{FLAGS} --config {tmp_path / 'config.yaml'}").output
    assert re.findall(r"Nothing reads the config key '(\w+)'", output) == ["z_los", "temperature"]
    assert "Loss: label_smoothing=0.1, z_loss=0.0, train_on_pad=False, token_mean=False\n" in output


def write_examples(folder, lengths):
    """Writes a training set of prompts and completions with these numbers of words."""
    random = np.random.default_rng(1)
    texts = [[" ".join(map(str, random.integers(2, 96, n))) for n in pair] for pair in lengths]
    lines = [json.dumps({"prompt": f"{a} ", "completion": b}) + "\n" for a, b in texts]
    (folder / "train.jsonl").write_text("".join(lines))


@pytest.mark.parametrize(
    "teacher, more",
    [
        ("teacher", "--mask-prompt --token-mean --grad-accumulation-steps 2"),
        ("capped", "--divergence js --max-seq-length 20 --mask-prompt"),
        ("padded", "--divergence reverse_kl --temperature 2"),
    ],
)
def test_a_cache_gives_the_live_teachers_losses(
    command, folder, tmp_path, monkeypatch, teacher, more
):
    write_examples(tmp_path, [(3, 9), (25, 20), (8, 2), (1, 30)])
    flags = f"{FLAGS} --data {tmp_path} --steps-per-report 1 --distill-weight 0.9 {more}"
    named, cached = f"--teacher {folder / teacher}", f"--teacher-cache {tmp_path / 'cache'}"
    live, filling = command("live", f"{flags} {named}"), command("a", f"{flags} {named} {cached}")
    monkeypatch.setattr(Checkpoint, "load", None)
    for log in (filling, command("b", f"{flags} {cached}")):
        assert log.training == pytest.approx(live.training, 1e-5)
        assert_same_adapters(log.adapters, live.adapters)
    with pytest.raises(SystemExit, match=f"lacks 4 of the 4 passages.*Pass {named}"):
        command("other", f"{FLAGS} {cached}")


def test_each_divergence_trains_differently(command, folder):
    flags = f"{FLAGS} --teacher {folder / 'teacher'} --distill-weight 1 --divergence"
    assert len({command(d, f"{flags} {d}").training[0] for d in ("kl", "reverse_kl", "js")}) == 3


UNEVEN = [(2, 2), (15, 15)]


def test_token_mean_gives_the_update_of_one_batch(command, tmp_path):
    write_examples(tmp_path, UNEVEN)
    flags = f"{FLAGS} --data {tmp_path}"
    whole, flags = command("whole", flags), f"{flags} --batch-size 1 --grad-accumulation-steps 2"
    assert_same_adapters(
        command("ours", f"{flags} --iters 8 --token-mean").adapters, whole.adapters
    )
    with pytest.raises(AssertionError):
        assert_same_adapters(command("means", f"{flags} --iters 8").adapters, whole.adapters)


@pytest.mark.slow
def test_token_mean_on_two_ranks_that_share_a_cache(command, folder, tmp_path):
    write_examples(tmp_path, UNEVEN)
    flags = f"{FLAGS} --data {tmp_path} --teacher {folder / 'teacher'}"
    more = f"{flags} --token-mean --teacher-cache {tmp_path / 'cache'}"
    output = launch_two(
        "-m", "mlx_losses", "lora", *arguments(folder, tmp_path / "two", more), env=UNCOMPILED
    )
    assert output.count("Loss: ") == 1, output
    adapters = mx.load(str(tmp_path / "two/adapters.safetensors"))
    assert_same_adapters(adapters, command("one", flags).adapters)


@pytest.mark.slow
def test_two_ranks_follow_stock_mlx_lm(folder, tmp_path):
    names = ("mlx_losses", "mlx_lm")
    script = ["import runpy, sys"]
    for name, flags in zip(names, [f"{FLAGS} --train-on-pad", FLAGS], strict=True):
        script.append(f"sys.argv[1:] = {['lora', *arguments(folder, tmp_path / name, flags)]}")
        script.append(f"try: runpy.run_module({name!r}, run_name='__main__')")
        script.append("except SystemExit as end: assert not end.code, end.code")
    script.append("import mlx.core as mx; print('ranks:', mx.distributed.init().size())")
    (tmp_path / "both.py").write_text("\n".join(script))
    output = launch_two(tmp_path / "both.py", env=UNCOMPILED)
    assert output.count("ranks: 2") == 2, output
    assert_same_adapters(
        *(mx.load(str(tmp_path / name / "adapters.safetensors")) for name in names)
    )


@pytest.mark.slow
def test_the_comparison_example(folder):
    script = ROOT / "examples/compare_lora.py"
    flags = ["--model", folder / "student", "--tokens", "32", "--steps", "3"]
    output = run(sys.executable, script, *flags, env=UNCOMPILED)
    assert float(re.search(r"losses differ by at most (\S+)", output)[1]) < 1e-3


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
        (
            "--teacher {}/capped",
            {"cross_entropy_float32_fast", "kl_logits_float32_float32"},
        ),
    ],
)
def test_a_gpu_first_checks_the_kernels_that_it_will_use(command, folder, request, flags, names):
    flags = f"{FLAGS} {flags.format(folder)}"
    unchecked = command("unchecked", flags)
    cases = request.getfixturevalue("checked_cases")
    assert command("checked", flags).training == unchecked.training
    assert {case.variant.name().removeprefix("mlx_losses_") for case in cases} == names
    assert {case.shape[1] for case in cases} == {tiny_models.VOCABULARY}


def test_the_reference_needs_no_check(command, checked_cases, monkeypatch):
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "1")
    assert command("plain", FLAGS, has_kernels=False).training
    assert not checked_cases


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
def test_a_bad_kernel_stops_it(command, checked_cases, tmp_path, fault, compiler_error, phrase):
    device = emulator.gpu(
        None, "mlx_losses_cross_entropy_float32", lambda s: s.replace("buffer(8)", fault)
    )
    with (
        emulator.running(device, compiler_error=compiler_error),
        pytest.raises(SystemExit, match=rf"(?s){phrase}.*MLX_LOSSES_REFERENCE=1"),
    ):
        command("bad", FLAGS)
    assert not (tmp_path / "bad/adapters.safetensors").exists()
