"""`python -m mlx_losses dwq` follows `mlx_lm.dwq`."""

import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.quant import dwq as stock

from mlx_losses import _blas, _core
from mlx_losses._commands import dwq
from mlx_losses._lm.checkpoint import Checkpoint

from support import tiny_models
from support.back_ends import HAS_GPU
from support.skips import lacks

CLASSES = 1100  # mlx-lm stores the best 1,024.
FLAGS = "--model full --bits 3 --num-samples 6 --batch-size 2 --learning-rate 1e-3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dwq")
    model, wide = tiny_models.build("qwen3", vocab_size=CLASSES), {"vocab_size": CLASSES}
    model.lm_head.weight *= 8  # For a loss that stands clear of rounding.
    tiny_models.save(folder / "full", "qwen3", model=model, **wide)
    tiny_models.save(folder / "2-bit", "qwen3", model=model, bits=2, **wide)
    tiny_models.save(folder / "stranger", "qwen3", words=range(95, -1, -1), bits=4, **wide)
    return folder


@pytest.fixture
def command(folder, tmp_path, monkeypatch):
    """Runs ours or mlx-lm's in this process, on made-up data. Returns each batch's loss."""
    monkeypatch.chdir(folder)
    # In bfloat16, its default, mlx-lm's own loss on a CPU is a percent off.
    monkeypatch.setattr(stock.dwq_quantize, "__defaults__", (mx.float32, False, 2.0))

    def run_it(name, flags="", is_stock=False, lengths=(5, 40), samples=(6, 4)):
        random, losses, all_sum = np.random.default_rng(0), [], mx.distributed.all_sum
        data = [
            (random.integers(2, 96, random.integers(*lengths)).tolist(), 0)
            for _ in range(sum(samples))
        ]

        def record(x, **keywords):
            losses.extend([x.item()] if mx.issubdtype(x.dtype, mx.floating) else [])
            return all_sum(x, **keywords)

        words = f"{FLAGS} --mlx-path {tmp_path / name} {flags}".split()
        _core.take_kernel_counts()
        with monkeypatch.context() as patch:
            patch.setattr(stock, "load_data", lambda *_: (data[: samples[0]], data[samples[0] :]))
            patch.setattr(mx.distributed, "all_sum", record)
            patch.setattr(sys, "argv", ["dwq", *words])
            stock.main() if is_stock else dwq.main(words)
        assert (_core.take_kernel_counts()[1] > 0) != is_stock
        assert len(losses) >= 3
        return losses

    return run_it


def head_of(path):
    return mlx_lm.load(str(path))[0].lm_head


@pytest.mark.parametrize("flags", ["", "--quantized-model 2-bit --max-seq-length 21"])
def test_it_follows_stock_mlx_lm_and_trains_the_heads_scales(command, folder, tmp_path, flags):
    ours, theirs = command("ours", flags), command("theirs", flags, is_stock=True)
    assert ours == pytest.approx(theirs, 1e-3)
    start = head_of(folder / "2-bit") if flags else head_of(folder / "full").to_quantized(64, 3)
    got, want = (head_of(tmp_path / name).scales - start.scales for name in ("ours", "theirs"))
    assert mx.abs(got - want).mean() < 0.02 * mx.abs(want).mean()


def test_each_reads_the_others_targets(command, tmp_path):
    ours, theirs = (f"--target-dir {tmp_path / name}" for name in "ab")
    want = command("theirs", theirs, is_stock=True)
    assert command("ours", theirs) == pytest.approx(want, 1e-3)
    assert command("ours", ours) == pytest.approx(want, 1e-3)
    assert command("theirs", ours, is_stock=True) == pytest.approx(want, 1e-3)
    with pytest.raises(SystemExit, match="made with other data or other flags"):
        command("ours", f"{ours} --batch-size 1")


def test_a_cache_gives_the_live_teachers_losses(command, tmp_path, monkeypatch):
    flags = f"--max-seq-length 30 --teacher-cache {tmp_path / 'cache'}"
    with pytest.raises(SystemExit, match=r"^0$"):
        command("none", f"{flags} --targets-only")
    monkeypatch.setattr(Checkpoint, "load", None)
    assert command("cached", flags) == pytest.approx(command("live", "--max-seq-length 30"), 1e-4)


def test_with_a_cache_the_teacher_leaves_memory(command, tmp_path, monkeypatch, no_buffer_cache):
    model = tiny_models.save(tmp_path / "big", "llama", intermediate_size=4096)
    size, active, validate = (model / "model.safetensors").stat().st_size, [], stock.tqdm.write
    monkeypatch.setattr(
        stock.tqdm, "write", lambda text: active.append(mx.get_active_memory()) or validate(text)
    )
    before = mx.get_active_memory()
    command("ours", f"--model {model} --teacher-cache {tmp_path / 'cache'}", lengths=(3, 5))
    assert 0 < max(active) - before < size / 2


def test_in_bfloat16_it_follows_stock_mlx_lm_with_its_loss_in_float32(command, monkeypatch):
    monkeypatch.setattr(stock.dwq_quantize, "__defaults__", (mx.bfloat16, False, 2.0))
    flags, loss = "--learning-rate 1e-6", stock.kl_div_loss
    ours = command("ours", flags, lengths=(5, 15))  # Too few for the CPU to convert the head.
    monkeypatch.setattr(stock, "kl_div_loss", lambda q, p: loss(q.astype(mx.float32), p))
    assert ours == pytest.approx(command("theirs", flags, is_stock=True, lengths=(5, 15)), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--target-dir {}/targets"], ids=["live", "stored"])
def test_it_never_holds_all_the_logits(command, tmp_path, no_buffer_cache, flags):
    if not (HAS_GPU or _blas.name()):
        lacks("OpenBLAS")
    model = tiny_models.save(tmp_path / "wide", "qwen3", vocab_size=16384, num_hidden_layers=1)
    flags = f"--model {model} --bits 4 --batch-size 32 --num-samples 32 {flags.format(tmp_path)}"
    mx.reset_peak_memory()
    command("ours", flags, lengths=(129, 130), samples=(32, 32))
    # A GPU takes larger chunks, and frees each a little later.
    assert mx.get_peak_memory() < (3 if HAS_GPU else 1) * 4096 * 16384 * mx.float32.size


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--bits 7", "--bits must be one of"),
        ("--group-size 0", "--group-size must be one of"),
        ("--num-samples 1", "--num-samples must be at least 2"),
        ("--teacher-cache a --target-dir b", "cannot go with --target-dir"),
        ("--model no/such/folder", "is no folder, and no Hugging Face repo"),
        ("--quantized-model full", "is not quantized"),
        ("--quantized-model stranger", "different tokenizers"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_is_loaded(command, monkeypatch, flags, phrase):
    monkeypatch.setattr(stock, "load", None)
    with pytest.raises(SystemExit, match=rf"^\[dwq\] .*{phrase}.*$"):
        command("bad", flags)
