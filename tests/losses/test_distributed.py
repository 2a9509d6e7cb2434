"""Two ranks on loopback give one process's loss and gradients."""

import json
import os

import mlx.core as mx
import pytest

import mlx_losses as ml

from support import ROOT, sharded_program
from support.arrays import normal
from support.processes import launch_two

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output = launch_two(
        sharded_program.__file__, folder, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    )
    assert len(list(folder.iterdir())) == 2, output
    return [json.loads(path.read_text()) for path in folder.iterdir()]


@pytest.mark.parametrize("setting", ["kernels", "reference"])
@pytest.mark.parametrize("name", sharded_program.CASES)
def test_two_ranks(reports, name, setting):
    for report in reports:
        assert report[f"{setting}: {name}"] == "right", report[f"{setting}: {name}"]


def test_a_group_of_one(back_end):
    logits, group = normal((3, 5)), mx.distributed.init()
    got = ml.cross_entropy(logits, [0, 1, 4], vocab_group=group)
    assert mx.array_equal(got, ml.cross_entropy(logits, [0, 1, 4]))
    with pytest.raises(ValueError, match="vocab_group needs class indices"):
        ml.cross_entropy(logits, logits, vocab_group=group)
    with pytest.raises(ValueError, match=r"vocab_group must be a group from .*, not 2"):
        ml.cross_entropy(logits, [0, 1, 4], vocab_group=2)
