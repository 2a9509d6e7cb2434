"""`kld` gives the figures of whole logits in float64, from a reference that has left memory."""

import json
import os
import re
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from mlx_losses import __main__
from mlx_losses._lm.checkpoint import Checkpoint

from support import oracle, tiny_models
from support.processes import run
from support.skips import need_module

# The tokenizer would split a word at its special tokens, "1" and "2".
WORDS = np.random.default_rng(0).choice([n for n in range(30, 96) if n % 10 not in (1, 2)], 70)
TEXT = "\n".join(" ".join(map(str, line)) for line in WORDS.reshape(-1, 10)) + "\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("kld"), tiny_models.build("llama")
    for name, bits in [("full", None), ("8-bit", 8), ("3-bit", 3)]:
        tiny_models.save(folder / name, "llama", bits=bits, model=model)
    tiny_models.save(folder / "starts", "gemma2", start_token="2")
    tiny_models.save(folder / "padded", "qwen3", vocab_size=128)
    tiny_models.save(folder / "stranger", "llama", words=[*range(50), "fifty", *range(51, 96)])
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture
def kld(folder, tmp_path, monkeypatch):
    """Runs the command in the folder of models, and returns its JSON."""
    monkeypatch.chdir(folder)

    def run_it(flags):
        words = f"kld --text text.txt --context 16 --json {tmp_path / 'kld.json'} {flags}"
        monkeypatch.setattr(sys, "argv", ["mlx_losses", *words.split()])
        assert __main__._main() == 0
        return json.loads((tmp_path / "kld.json").read_text(), parse_constant=pytest.fail)

    return run_it


def whole_logits(reference, model, start_token=None, context=16):
    """Returns the fields of `compare` by llama.cpp's protocol, in float64."""
    ids = np.array([start_token] * (start_token is not None) + WORDS.tolist())
    tokens = ids[: len(ids) // context * context].reshape(-1, context)
    tokens[:, 0] = start_token or tokens[:, 0]
    logits = [mlx_lm.load(name)[0](mx.array(tokens)) for name in (model, reference)]
    logits = [np.array(x[:, context // 2 : -1, :96], np.float64) for x in logits]
    return oracle.compare(*logits, tokens[:, context // 2 + 1 :])


@pytest.mark.parametrize(
    "reference, model, start_token",
    [
        ("full", "3-bit", None),
        ("3-bit", "padded", None),
        ("padded", "starts", None),
        ("starts", "full", 2),
    ],
)
def test_it_agrees_with_float64(back_end, kld, reference, model, start_token):
    (got,) = kld(f"--reference {reference} --model {model}")
    want = whole_logits(reference, model, start_token)
    kl, change = want["kl"], np.exp(want["log_prob"]) - np.exp(want["reference_log_prob"])
    perplexities = [np.exp(-want[name].mean()) for name in ("log_prob", "reference_log_prob")]
    pairs = [
        (got["perplexity"], perplexities[0]),
        (got["reference_perplexity"], perplexities[1]),
        (got["perplexity_ratio"], perplexities[0] / perplexities[1]),
        (got["same_top"], np.mean(want["prediction"] == want["reference_prediction"])),
        (got["kl"]["mean"], kl.mean()),
        (got["kl"]["error"], kl.mean(1).std(ddof=1) / 2),
        (got["kl"]["median"], np.median(kl)),
        (got["kl"]["p99"], np.percentile(kl, 99)),
        (got["kl"]["max"], kl.max()),
        (got["probability_change"]["mean"], change.mean()),
        (got["probability_change"]["rms"], np.sqrt(np.mean(change**2))),
    ]
    assert (got["model"], got["tokens"]) == (model, 4 * 7)
    np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=1e-4)

    worst, (chunk, column) = got["worst"][0], np.unravel_index(kl.argmax(), kl.shape)
    place = 16 * chunk + 9 + column - (start_token is not None)
    assert (worst["kl"], worst["token"]) == (got["kl"]["max"], str(WORDS[place]))
    assert worst["before"].split()[-3:] == [str(word) for word in WORDS[place - 3 : place]]


def test_a_full_cache_stands_for_the_reference(kld, tmp_path, monkeypatch, capsys):
    flags = f"--model full 8-bit 3-bit --cache {tmp_path / 'cache'}"
    kld(f"--reference full {flags} --chunks 2")
    with pytest.raises(SystemExit, match=r"lacks 2 of the 4 passages.*Pass --reference full"):
        kld(flags)
    first = kld(f"--reference full {flags}")
    assert 0 <= first[0]["kl"]["max"] < 1e-6 < first[1]["kl"]["mean"] < first[2]["kl"]["mean"]
    assert first[0]["bytes"] > first[1]["bytes"] > first[2]["bytes"]
    printed = capsys.readouterr().out
    assert re.search(rf"\n3-bit +[\d.]+ +[\d.]+ +{first[2]['kl']['mean']:.6f}", printed)

    loaded, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda self: loaded.append(self.flag) or load(self))
    assert kld(flags) == kld(f"--reference full {flags}") == first
    assert set(loaded) == {"--model"}


def test_one_model_is_in_memory_at_a_time(kld, tmp_path, no_buffer_cache):
    for name in "ab":
        tiny_models.save(tmp_path / name, "llama", intermediate_size=4096)
    size, before = (tmp_path / "a/model.safetensors").stat().st_size, mx.get_active_memory()
    mx.reset_peak_memory()
    kld(f"--reference {tmp_path / 'a'} --model {tmp_path / 'b'} {tmp_path / 'a'}")
    assert size < mx.get_peak_memory() - before < 1.5 * size


def test_one_chunk_has_no_error(kld):
    (got,) = kld("--reference full --model 3-bit --chunks 1")
    assert (got["tokens"], got["kl"]["error"]) == (7, None)


def test_the_plot_names_each_model(kld, tmp_path):
    need_module("matplotlib")
    kld(f"--reference full --model 8-bit 3-bit --plot {tmp_path / 'kl.svg'}")
    assert all(name in (tmp_path / "kl.svg").read_text() for name in ("8-bit", "3-bit"))


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")]
)
def test_a_text_as_people_save_it(kld, tmp_path, encoding, newline):
    (tmp_path / "saved.txt").write_text(TEXT, encoding, newline=newline)
    flags = "--reference full --model 3-bit"
    assert kld(f"{flags} --text {tmp_path / 'saved.txt'}") == kld(flags)


@pytest.mark.slow
def test_it_prints_any_text_on_an_ascii_terminal(tmp_path):
    words = ["0", "1", *(f"\N{GREEK SMALL LETTER ALPHA}{chr(0x4E00 + n)}" for n in range(94))]
    model = tiny_models.save(tmp_path / "greek", "llama", words=words)
    (tmp_path / "text.txt").write_text(" ".join(words), "utf-8")
    flags = "--reference", model, "--model", model, "--text", "text.txt", "--context", 16
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    printed = run(sys.executable, "-m", "mlx_losses", "kld", *flags, cwd=tmp_path, env=environment)
    assert r"\u03b1" in printed


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--context 71", "too short: it has 70 tokens, and one chunk needs 71"),
        ("--context 2", "--context must be at least 3"),
        ("--chunks 0", "--chunks must be at least 1"),
        ("--text nowhere.txt", "nowhere.txt cannot be read: No such file"),
        ("--text full", "cannot be read: Is a directory"),
        ("--text full/model.safetensors", "is not text"),
        ("--json no/folder.json", "--json needs a file in a folder that exists"),
        ("--json text.txt", "would overwrite the text"),
        ("--plot kl.docx", "--plot needs a picture's name"),
        ("--model no/such/folder", "no/such/folder is no folder, and no Hugging Face repo"),
        ("--model .", "is no model"),
        ("--model stranger", "id 50 is the token '50' in one and 'fifty' in the other"),
        ("--cache text.txt", "must be a folder"),
        ("--cache full", "is no teacher cache, and holds"),
        ("--reference=", "Pass --reference, or the --cache"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_is_loaded(kld, monkeypatch, flags, phrase):
    monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(SystemExit, match=rf"^\[kld\] .*{phrase}.*$"):
        kld(f"--reference full --model 8-bit {flags}")
