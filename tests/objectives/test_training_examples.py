"""The DPO and GRPO examples, on a tiny model."""

import json
import re
import sys

import dpo
import grpo
import mlx.core as mx
import preferences
import pytest
from mlx_lm.utils import load
from sums import Question

from mlx_losses import objectives

from support import tiny_models
from support.arrays import log_softmax

pytestmark = pytest.mark.filterwarnings("error:.*No head can be read")

WORDS = 20
RECORDS = [{"prompt": f"{n % 9 + 2} 3", "chosen": "5 5", "rejected": "7"} for n in range(20)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    mx.random.seed(0)
    folder = tmp_path_factory.mktemp("models") / "llama"
    return str(tiny_models.save(folder, "llama", range(WORDS), vocab_size=WORDS))


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["example", "--model", model, *map(str, arguments)])
        example.main()
        return capsys.readouterr()

    return run


def write(folder, lines, encoding="utf-8", end="\n"):
    path = folder / "pairs.jsonl"
    path.write_bytes(end.join(lines).encode(encoding))
    return path


def before_and_after(output):
    return [float(n) for n in re.findall(r"held-out \w+ (?:before|after): ([\d.]+)", output.out)]


def gain_from_adapters(model, adapters):
    """Returns what they add to each log-probability after one prompt, in stock mlx-lm."""
    tuned, plain = (load(model, adapter_path=path)[0] for path in (str(adapters), None))
    tokens = mx.array([[2, 3]])
    return (log_softmax(tuned(tokens)) - log_softmax(plain(tokens)))[0, -1]


def test_dpo_learns_a_preference(back_end, run, model, tmp_path):
    data = write(tmp_path, map(json.dumps, RECORDS))
    output = run(dpo, "--data", data, "--steps", 6, "--learning-rate", 1e-3)
    assert before_and_after(output) == [0.5, 1]
    assert "DPO: 100%" in output.err
    assert (tmp_path / "dpo.png").read_bytes().startswith(b"\x89PNG")
    gain = gain_from_adapters(model, tmp_path / "dpo_adapters")
    assert gain[5] > 0 > gain[7]


def test_dpo_has_data_built_in(back_end, run):
    assert before_and_after(run(dpo, "--steps", 1, "--pairs", 20))[0] == 0.5


def test_grpo_scores_what_it_sampled(back_end, run, model, tmp_path, monkeypatch):
    drawn, scored, draw, objective = [], [], mx.random.categorical, objectives.grpo

    def watched_draw(logits):
        tokens = draw(logits)
        drawn.append(mx.take_along_axis(log_softmax(logits[:, 0]), tokens, -1))
        return tokens

    def watched_objective(log_probs, advantages, mask):
        length = int(mask.sum(-1).max())
        scored.append(
            (mx.concatenate(drawn[-length:], -1), log_probs[:, -length:], mask[:, -length:])
        )
        return objective(log_probs, advantages, mask)

    monkeypatch.setattr(mx.random, "categorical", watched_draw)
    monkeypatch.setattr(objectives, "grpo", watched_objective)
    monkeypatch.setattr(grpo, "HELD_OUT", 0.01)
    output = run(grpo, "--steps", 3, "--prompts", 1, "--group-size", 32, "--temperature", 1.7)
    assert len(scored) == 3
    for sampled, log_probs, mask in scored:
        assert mx.allclose(mx.where(mask, sampled, 0), log_probs, atol=1e-4)
    assert len(before_and_after(output)) == 2
    assert (tmp_path / "grpo.png").read_bytes().startswith(b"\x89PNG")
    assert gain_from_adapters(model, tmp_path / "grpo_adapters").any()


def test_the_reward():
    replies = {"12": 1, " 12\n": 1, "5 + 7 = 12.": 0.5, "12, or 13": 0, "112": 0, "": 0}
    assert {reply: Question(5, 7).reward(reply) for reply in replies} == replies


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_users_save_them(tmp_path, encoding, end):
    record = {"id": 1, "prompt": "Grüße\u2028世界", "chosen": "a\nb", "rejected": ""}
    lines = [json.dumps(record, ensure_ascii=False)] * 2
    found = preferences.read(write(tmp_path, lines, encoding, end))
    assert [(p.prompt, p.chosen, p.rejected) for p in found] == [
        ("Grüße\u2028世界", "a\nb", "")
    ] * 2


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"prompt": "2", "chosen": "5"', "not a JSON object on one line"),
        ('["2", "5", "7"]', "must be one JSON object, not a list"),
        ('{"prompt": "2", "chosen": "5"}', "has no 'rejected'"),
        ('{"prompt": "2", "chosen": null, "rejected": "7"}', "'chosen' must be a string"),
        (r'{"prompt": "\ud83d", "chosen": "5", "rejected": "7"}', "'prompt' holds half"),
        ('{"prompt": "", "chosen": "5", "rejected": "7"}', "the prompt has 0 tokens"),
        ('{"prompt": "2 2 2 2", "chosen": "5", "rejected": "7"}', "the prompt has 4 tokens"),
    ],
)
def test_a_bad_record_is_named_by_its_line(run, tmp_path, line, message):
    data = write(tmp_path, [json.dumps(RECORDS[0]), "", line])
    with pytest.raises(SystemExit, match=f"pairs.jsonl, line 3: {message}"):
        run(dpo, "--data", data, "--max-length", 4)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "at least 2 records"),
        ("é".encode("cp1252"), "UTF-8 or UTF-16"),
        (None, "No such file"),
    ],
)
def test_a_bad_file(run, tmp_path, content, message):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(dpo, "--data", "data")


@pytest.mark.parametrize(
    "flag, value", [("--group-size", 1), ("--temperature", 0), ("--adapter-path", "no/such")]
)
def test_a_bad_flag(run, capsys, flag, value):
    with pytest.raises(SystemExit):
        run(grpo, flag, value)
    assert flag in capsys.readouterr().err.splitlines()[-1]
