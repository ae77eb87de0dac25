"""Several outputs in one Loader, and repeats."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import counting
from support.cases import picture, saved
from support.commands import cli, sets
from support.data import GOLDEN_MODELS, write_tar
from support.layouts import write

from shardencode import Loader
from shardencode.errors import UsageError

SHAPES = [(16, 16), (8, 32), (32, 8)]
SETS = {"a": ("webdataset", [range(9), range(9, 11)]), "b": ("parquet", [range(11, 18)]), "c": ("files", [[18]])}
JOB = f"""
encoders.e = {{type = "vq", model = "{GOLDEN_MODELS["f8"]}", fit = "bucket", resolution = 16}}
output.fields = {{codes = "e.codes", times = {{value = "input.json.times", dtype = "int64"}}}}
run.workers = 0
"""


def times(number):
    return [1, 0, 3, 1, 2][number % 5]


def encode(folder, sink, shards, *more):
    for at, numbers in enumerate(shards):
        files = {f"{n}.png": saved(picture(n, SHAPES[n % 3][::-1])) for n in numbers}
        files |= {f"{n}.json": json.dumps({"times": times(n)}).encode() for n in numbers}
        write_tar(folder / f"in/{at}.tar", sorted(files.items()))
    (folder / "job.toml").write_text(JOB)
    keys = sets(output__type=sink, encoders__e__buckets=SHAPES)
    cli("run", folder / "job.toml", "--input", folder / "in", "--output", folder / "out", *keys, *more)
    return folder / "out"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return {name: encode(tmp_path_factory.mktemp(name), *how) for name, how in SETS.items()}


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    mix=st.dictionaries(st.sampled_from(list(SETS)), st.integers(1, 4), min_size=1),
    by_field=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3),
    drop_last=st.booleans(),
)
def test_each_sample_comes_as_often_as_it_should_whatever_the_resumes(outputs, mix, by_field, legs, drop_last):
    wanted = Counter()
    for name, repeats in mix.items():
        wanted += {str(n): repeats * (times(n) if by_field else 1) for shard in SETS[name][1] for n in shard}
    state, seen, spare = None, Counter(), 0
    for at, (ranks, batch_size, steps) in enumerate(legs, 1):
        ranks = 1 if drop_last and wanted.total() < 6 * batch_size else ranks
        options = {"repeats": "times" if by_field else None, "drop_last": drop_last, "world_size": ranks}
        by_rank, unseen = [], (wanted - seen).total()
        for rank in range(ranks):
            loader = Loader({outputs[name]: n for name, n in mix.items()}, batch_size, rank=rank, **options)
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(0)
            by_rank.append(list(itertools.islice(loader, None if at == len(legs) else steps)))
        (taken,) = set(map(len, by_rank))
        state, spare = loader.state_dict(), spare + max(taken * ranks - unseen, 0)
        for batch in itertools.chain(*by_rank):
            ((height, width),) = {SHAPES[int(key) % 3] for key in batch["__key__"]}
            assert batch["codes"].shape[1:] == (height // 8, width // 8) and len(batch["codes"]) <= batch_size
            assert batch["times"].tolist() == [times(int(key)) for key in batch["__key__"]]
            seen.update(batch["__key__"])
    assert loader.total == wanted.total() and (seen - wanted).total() == spare
    assert (wanted - seen).total() == loader.left_over and (drop_last or not loader.left_over)


def test_a_batch_mixes_the_outputs(outputs):
    batches = [set(map(int, batch["__key__"])) for batch in Loader({outputs["a"]: 9, outputs["b"]: 14}, 8)]
    assert sum(min(batch) < 11 <= max(batch) for batch in batches) > 0.8 * len(batches)


def test_outputs_that_disagree_are_refused(outputs):
    flipped = encode(Path("flipped"), "webdataset", [[0]], *sets(encoders__e__flip=True))
    with pytest.raises(UsageError, match=r"out has encoders\.e\.flip = (false|unset), and .*flipped/out has true"):
        Loader([outputs["a"], flipped], 1)
    assert len(Loader([outputs["a"], flipped], 1, fields="times")) == 12
    richer = encode(Path("richer"), "webdataset", [[0]], *sets(output__fields__meta="input.meta"))
    with pytest.raises(UsageError, match="has the field meta"):
        Loader([outputs["a"], richer], 1)
    with pytest.raises(UsageError, match="other repeats"):
        Loader({outputs["a"]: 2}, 1).load_state_dict(Loader(outputs["a"], 1).state_dict())
    for wrong in (0, 1.5, 10**9):
        with pytest.raises(UsageError, match=r"the repeats of .* must be a whole number"):
            Loader({outputs["a"]: wrong}, 1)


def test_a_folders_name_gives_its_repeats():
    write({f"{folder}/a.png": saved(picture(0, (8, 8))) for folder in ("3_cat", "1_dog")}, "in")
    Path("job.toml").write_text('input.type = "folder"\noutput.fields.repeats = "input.repeats"\nrun.workers = 0')
    cli("run", "job.toml", "--input", "in", "--output", "out")
    (batch,) = Loader("out", 4, repeats="repeats")
    assert sorted(key[:5] for key in batch["__key__"]) == ["1_dog", "3_cat", "3_cat", "3_cat"]


def test_caption_dropout_refuses_an_own_text_encoders_field(source):
    cli("run", *counting.job())
    with pytest.raises(UsageError, match="letters is your own encoder's, and has no empty prompt"):
        Loader("out", 1, caption_dropout=0.1)
