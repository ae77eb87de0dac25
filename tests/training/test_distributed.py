import json
import signal
from pathlib import Path

import pytest
import torch
from support import trainers
from support.outputs import numbered, values

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("distributed"), "webdataset", [20, 5, 31])


@pytest.mark.parametrize("program", [trainers.with_ddp, trainers.with_accelerate])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(output, program):
    assert trainers.on_two_ranks(program, output, ["whole", "killed"])[0] in (-signal.SIGKILL, 1)
    assert not list(Path().glob("killed-*"))
    assert trainers.on_two_ranks(program, output, ["resumed"]) == [0, 0]
    steps, weights = torch.load("whole-0.pt")
    assert steps == 21
    for rank in (0, 1):
        steps_after, weights_after = torch.load(f"resumed-{rank}.pt")
        assert steps_after == steps - trainers.SAVED_AT and all(map(torch.equal, weights, weights_after))


def test_a_dataset_gives_each_sample_once_if_made_early_or_prepared_by_accelerate(output):
    assert trainers.on_two_ranks(trainers.read_in_every_way, output) == [0, 0]
    first, second = (json.loads(Path(f"seen-{rank}.json").read_text()) for rank in (0, 1))
    for way in first:
        expected = [values(number).tolist() if "prepared" in way else number for number in range(56)]
        assert sorted(first[way] + second[way]) == sorted(expected) and len(first[way]) == 28, way
