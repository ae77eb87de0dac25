import io
import itertools
import json
import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import models
from support.cases import picture, saved
from support.commands import cli, sets
from support.data import GOLDEN_MODELS, write_tar
from support.outputs import data_bytes, flip, note_reads, numbered, numbered_job, values, without_index
from support.tables import write_table

from shardencode import Dataset, Encoder, Loader, sinks
from shardencode.errors import Error, UsageError

pytestmark = pytest.mark.slow

COUNTS = [23, 1, 0, 40, 9, 17]
SHAPES = [(16, 16), (8, 32), (32, 8)]


def numbers(batches):
    return [batch["n"] for batch in batches]


def flat(batches):
    return [number for batch in numbers(batches) for number in batch]


def shape_of(number):
    return SHAPES[number % 5 % 3]


def bucketed(folder, sink):
    for shard, count in enumerate(COUNTS):
        own = range(sum(COUNTS[:shard]), sum(COUNTS[:shard]) + count)
        files = [{"png": saved(picture(n, shape_of(n)[::-1])), "json": b'{"n": %d}' % n} for n in own]
        entries = [(f"{n:06d}.{name}", data) for n, each in zip(own, files, strict=True) for name, data in each.items()]
        write_tar(folder / f"in/{shard}.tar", entries)
    (folder / "job.toml").write_text(
        f'encoders.e = {{type = "vq", model = "{GOLDEN_MODELS["f8"]}", fit = "bucket", resolution = 16}}\n'
        'output.fields = {codes = "e.codes", n = {value = "input.json.n", dtype = "int64"}}\nrun.workers = 0'
    )
    more = sets(output__type=sink, encoders__e__buckets=SHAPES)
    cli("run", folder / "job.toml", "--input", folder / "in", "--output", folder / "out", *more)
    return folder / "out"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    made = {sink: numbered(tmp_path_factory.mktemp(sink), sink, COUNTS) for sink in sinks.TYPES}
    made |= {f"{s} buckets": bucketed(tmp_path_factory.mktemp(s), s) for s in ("webdataset", "parquet", "files")}
    return made | {f"{kind} without index": without_index(output) for kind, output in made.items()}


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    """40 shards of 1,300 samples. A shard is a class."""
    return numbered(tmp_path_factory.mktemp("classes"), "webdataset", [1300] * 40, width=0)


def test_a_batch_of_sorted_data_holds_most_classes(classes):
    loader = Loader(classes, 256)
    mixes = [len({number // 1300 for number in batch}) for batch in numbers(loader)]
    assert len(mixes) == len(loader) == 203 and np.median(mixes) >= 30


def test_three_ranks_stop_and_two_go_on(classes, caplog):
    first = [Loader(classes, 64, fields=["n"], rank=rank, world_size=3) for rank in range(3)]
    before = [batch for loader in first for batch in itertools.islice(loader, 100)]
    state = json.loads(json.dumps(first[0].state_dict()))
    assert state == first[2].state_dict() and len(json.dumps(state)) < 160
    second = [Loader(classes, 64, fields=["n"], rank=rank, world_size=2, num_workers=rank) for rank in range(2)]
    for loader in second:
        loader.load_state_dict(state)
    with caplog.at_level(logging.INFO, "shardencode"):
        after = [list(loader) for loader in second]
    keys = Counter(key for batch in before + after[0] + after[1] for key in batch["__key__"])
    assert set(keys.values()) == {1} and len(after[0]) == len(after[1])
    assert 52_000 - len(keys) == second[0].left_over == 32 and "32 of 52,000 samples are left over" in caplog.text


KINDS = [*sinks.TYPES, "webdataset buckets", "parquet buckets", "files buckets"]


@pytest.mark.parametrize("kind", [*KINDS, *(f"{kind} without index" for kind in KINDS[:6])])
@settings(max_examples=5, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    legs=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(0, 3), st.integers(0, 6)), min_size=2),
    epoch=st.integers(0, 9),
)
def test_every_kind_of_output_resumes_at_any_size(outputs, kind, legs, epoch):
    state, seen, legs = None, [], legs[:3]
    for at, (ranks, batch_size, workers, steps) in enumerate(legs, 1):
        counts, states = set(), []
        for rank in range(ranks):
            loader = Loader(outputs[kind], batch_size, seed=3, num_workers=workers, rank=rank, world_size=ranks)
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(epoch)
            batches = list(itertools.islice(loader, None if at == len(legs) else steps))
            counts.add(len(batches))
            states.append(loader.state_dict())
            for batch in batches:
                own = [int(number) for number in batch["n"]]
                assert batch["__key__"] == [f"{number:06d}" for number in own] and len(own) == batch_size
                if "buckets" in kind:
                    ((height, width),) = set(map(shape_of, own))
                    assert batch["codes"].shape == (batch_size, height // 8, width // 8)
                else:
                    assert batch["txt"] == [f'a "{number}"' for number in own]
                    assert np.array_equal(batch["v"], [values(number) for number in own])
                seen += own
        assert len(counts) == 1 and all(each == states[0] for each in states)
        state = states[-1]
    assert len(seen) == len(set(seen)) == sum(COUNTS) - loader.left_over
    assert loader.left_over < (ranks + 2 * ("buckets" in kind)) * batch_size


def test_the_order_follows_from_seed_and_epoch_and_not_from_workers(outputs):
    def order(epoch=0, **more):
        loader = Loader(outputs["npy"], 4, **more)
        loader.set_epoch(epoch)
        return flat(loader)

    assert order() == order(num_workers=0) == order(num_workers=5)
    assert len({tuple(each) for each in (order(), order(1), order(seed=1), sorted(order()))}) == 4


def test_a_state_resumes_one_pass_and_then_the_next_epoch_follows(outputs, caplog):
    loader, resumed = Loader(outputs["npy"], 4), Loader(outputs["npy"], 4)
    loader.set_epoch(2)
    whole, states = zip(*((batch["n"], loader.state_dict()) for batch in loader), strict=True)
    torch.save(states[4], file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert resumed.epoch == 2 and resumed.state_dict() == states[4]
    resumed.set_epoch(2)
    assert next(iter(resumed))["n"] == whole[5]  # A peek.
    assert numbers(resumed) == list(whole[5:]) and resumed.state_dict() == states[-1]
    loader.set_epoch(3)
    assert resumed.epoch == 3 and numbers(resumed) == (following := numbers(loader)) != list(whole)
    resumed.load_state_dict(states[-1])
    assert resumed.epoch == 3 and numbers(resumed) == following
    resumed.load_state_dict(states[-1])
    resumed.set_epoch(2)
    assert numbers(resumed) == [] and numbers(resumed) == following
    resumed.set_epoch(2)
    assert numbers(resumed) == list(whole)
    resumed.load_state_dict(states[4])
    resumed.set_epoch(3)
    assert len(numbers(resumed)) == len(whole) and "discards" not in caplog.text
    resumed.load_state_dict(states[4])
    resumed.set_epoch(0)
    assert "discards the loaded state" in caplog.text


def test_a_state_follows_a_copy_and_is_refused_elsewhere(outputs):
    loader = Loader(outputs["npy"], 4)
    whole = numbers(Loader(outputs["npy"], 4))
    next(iter(loader))
    state = loader.state_dict()
    copy = Loader(shutil.copytree(outputs["npy"], "copy"), 4, fields="n")
    copy.load_state_dict(state)
    assert numbers(copy) == whole[1:]
    for other, given_state, cause in [
        (Loader(outputs["csv"], 4), state, "saved for another output"),
        (Loader(outputs["npy"], 4, seed=1), state, "saved with seed=0"),
        (loader, {"loader": state}, "not a state of"),
        (loader, None, "not a state of"),
        (loader, state | {"legs": [[0, 4, 1]]}, "not a state of"),
        (loader, state | {"legs": [[1, 4, 99]]}, "more samples than"),
        (loader, state | {"version": 3}, "newer release"),
    ]:
        with pytest.raises(UsageError, match=cause):
            other.load_state_dict(given_state)


def test_training_goes_on_after_a_repair_that_adds_an_index(tmp_path):
    job = numbered_job(tmp_path, "webdataset", [200])
    cli("run", *job)
    old = without_index(tmp_path / "out")
    loader = Loader(old, 10)
    whole = numbers(Loader(old, 10))
    list(itertools.islice(loader, 3))
    flip(old / "00000.tar", 600)
    cli("verify", old, "--deep", "--repair", code=None)
    cli("run", *job, "--output", old)
    repaired = Loader(old, 10)
    assert numbers(repaired) != whole
    repaired.load_state_dict(loader.state_dict())
    assert numbers(repaired) == whole[3:]


@pytest.mark.parametrize("sink", ["webdataset", "npy"])
def test_each_byte_is_read_once_across_ranks_and_a_resume(tmp_path, monkeypatch, sink):
    output = numbered(tmp_path, sink, [100] * 4, width=10_000)
    size, reads = data_bytes(output), note_reads(monkeypatch)
    for rank in range(4):
        loader = Loader(output, 10, rank=rank, world_size=4)
        states = [loader.state_dict() for _ in loader]
    assert size <= sum(reads) < 1.1 * size
    reads.clear()
    for rank in range(2):
        loader = Loader(output, 10, rank=rank, world_size=2)
        loader.load_state_dict(states[7])
        assert len(list(loader)) == 4
    assert sum(reads) < 0.25 * size


def test_it_reads_from_s3_in_large_pieces(classes, bucket, proxy):
    folder = Path(shutil.copytree(classes, "copy", ignore=shutil.ignore_patterns("commits")))
    batch = next(iter(Loader(bucket.upload(folder, "out"), 256, num_workers=0)))
    assert batch["n"] == next(iter(Loader(classes, 256)))["n"]
    assert sum("range" in request.headers for request in proxy.requests) < 130  # For 17,000 samples.


def test_an_extension_that_lacks_samples_reads_as_one_with_its_buckets(outputs):
    kept = [number for number in range(sum(COUNTS)) if number % 7 != 3]
    Path("job.toml").write_text('output = {type = "npy", fields.better = "input.better"}')
    more = sets(input__join=write_table("t.parquet", kept, key=int), input__join_key="key", run__max_bad_fraction=1)
    cli("run", "job.toml", "--output", "more", *sets(output__extends=outputs["webdataset buckets"]), *more)
    loader = Loader("more", 3)
    for batch in loader:
        own = batch["n"].tolist()
        assert [len(text) - 1 for text in batch["better"]] == own and len(set(map(shape_of, own))) == 1
    given_numbers = [int(number) for number in flat(loader)]
    assert set(given_numbers) <= set(kept) and len(set(given_numbers)) == len(kept) - loader.left_over > 70


class Rows(Encoder):
    def prepare(self, sample):
        return np.full((2 + int(sample.key) // 6, 3), int(sample.key), np.float32)

    def encode(self, batch):
        return batch


def test_an_own_encoders_shapes_are_buckets_even_if_each_shard_has_one(tmp_path):
    cli(
        "run",
        *numbered_job(tmp_path, "webdataset", [6, 6], width=0),
        *sets(encoders__e__type=f"{__file__}:Rows", output__fields__v="e.features"),
    )
    loader = Loader("out", 3)
    assert loader.fields["v"]["shape"] == [-1, 3]
    for batch in loader:
        assert "v.mask" not in batch and batch["v"].tolist() == [[[n] * 3] * (2 + n // 6) for n in batch["n"]]


def test_a_bucket_that_is_smaller_than_a_batch_gives_a_short_one(outputs):
    loader = Loader(outputs["webdataset buckets"], 20)
    assert len(loader) == 3 and sorted(map(len, numbers(loader))) == [18, 20, 20]
    assert [len(batch) for batch in numbers(Loader(outputs["npy"], 40, drop_last=False))] == [40, 40, 10]


@pytest.mark.parametrize("kind", ["webdataset", "parquet", "npy without index"])
def test_files_may_be_touched_during_an_epoch(outputs, kind):
    copy, given_numbers = Path(shutil.copytree(outputs[kind], "copy")), []
    for step, batch in enumerate(Loader(copy, 1, num_workers=0)):
        given_numbers += batch["n"]
        for path in copy.rglob("*") if step < 2 else ():
            os.utime(path, (step, step))
    assert sorted(given_numbers) == list(range(sum(COUNTS)))


def test_what_is_read_at_once_is_bounded_whichever_shards_are_large(tmp_path, monkeypatch):
    for shard, size in enumerate([10] * 17 + [100_000]):  # The large one is not among those that size the windows.
        write_tar(tmp_path / f"in/{shard:02d}.tar", [(f"{shard}-{n}.png", bytes(size)) for n in range(20)])
    Path("job.toml").write_text('output.fields.bin = "input.png"\nrun.workers = 0')
    cli("run", "job.toml", "--input", "in", "--output", "out")
    unbounded = [batch["__key__"] for batch in Loader("out", 2)]
    monkeypatch.setattr("shardencode.training.fetching.LOAD_BYTES", 300_000)
    reads, held, keys = note_reads(monkeypatch), [], []
    for batch in Loader("out", 2, num_workers=0):
        held.append(
            sum(size for size in reads if size > 50_000) - 100_000 * sum(key[:2] == "17" for k in keys for key in k)
        )
        keys.append(batch["__key__"])
    assert keys == unbounded and max(held) < 500_000


def test_a_reader_that_shuffles_keeps_the_splits_apart(tmp_path):
    def encoded(name, splits):
        for split in splits:
            write_tar(tmp_path / f"{name}-in/{split}/0.tar", [(f"{split}{n}.txt", b"a") for n in range(4)])
        cli("run", "job.toml", "--input", f"{name}-in", "--output", name)
        return name

    def splits_of(batches):
        return {key[:-1] for batch in batches for key in batch["__key__"]}

    Path("job.toml").write_text('output.fields.txt = "input.text"\nrun.workers = 0')
    both, no_train = encoded("both", ["train", "test"]), encoded("no_train", ["test", "validation"])
    assert splits_of(Loader(both, 2)) == {"train"} and splits_of(Loader(both, 2, split="test")) == {"test"}
    assert (len(Dataset(both, seed=0)), len(Dataset(both))) == (4, 8)
    mixed = Loader(both, 2, split=["test", "train"])
    assert splits_of(mixed) == {"train", "test"}
    with pytest.raises(UsageError, match=r"pass split=\['test', 'train'\]"):
        Loader(both, 2).load_state_dict(mixed.state_dict())
    for reader in (lambda: Loader(no_train, 2), lambda: Dataset(no_train, seed=1)):
        with pytest.raises(UsageError, match="the splits test, validation, and none is train"):
            reader()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"batch_size": 46, "rank": 0, "world_size": 2}, "do not fill a batch of 46"),
        ({"latents": "mode"}, 'must be "sample" or "mean"'),
        ({"latents": "mean"}, "no vae encoder"),
        ({"repeats": 3}, "repeats names a field"),
        ({"repeats": "txt"}, "repeats are whole numbers"),
        ({"seed": None}, "seed must be a whole number"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"caption_dropout": 10}, "from 0 to 1"),
        ({"caption_dropout": 0.1}, "holds no empty prompt"),
        ({"fields": ["text"]}, "Did you mean txt"),
        ({"split": "test"}, "has no split test"),
        ({"rank": 1}, "Give both"),
    ],
)
def test_wrong_arguments_are_refused(outputs, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        iter(Loader(outputs["npy"], **{"batch_size": 4} | arguments))


def test_an_unfinished_output_is_refused(tmp_path):
    cli("run", *numbered_job(tmp_path, "npy", [3, 3]), "--end-shard", 0)
    with pytest.raises(Error, match="1 of 2 shards are not done"):
        Loader("out", 2)


def test_a_chain_is_padded_and_drops_a_samples_captions_together(tmp_path):
    captions = [" ".join(["a"] * (1 + number % 7)) for number in range(120)]
    for shard in range(3):
        write_tar(tmp_path / f"in/{shard}.tar", [(f"{n}.txt", captions[n].encode()) for n in range(shard, 120, 3)])
    model = models.t5(tmp_path / "model")
    for name, more in [("one", ["--input", "in"]), ("two", sets(output__extends="one", output__type="parquet"))]:
        encoder = f'{{type = "text", model = "model", trim = true, prefix = "{name}: "}}'
        Path("job.toml").write_text(f'encoders.{name} = {encoder}\noutput.fields.{name} = "{name}.states"')
        cli("run", "job.toml", "--output", name, *more, *sets(run__workers=0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.T5EncoderModel.from_pretrained(model).requires_grad_(False)
    states = {
        (name, text): encoder(**tokenizer(f"{name}: {text}", return_tensors="pt")).last_hidden_state[0]
        for name in ("one", "two")
        for text in {"", *captions}
    }

    def dropped(batches):
        keys = []
        for batch in batches:
            for at, key in enumerate(batch["__key__"]):
                is_dropped = batch["one.mask"][at].sum() == len(states["one", ""])
                keys += [key] if is_dropped else []
                for name in ("one", "two"):
                    rows, mask = batch[name][at], batch[f"{name}.mask"][at]
                    torch.testing.assert_close(rows[mask], states[name, "" if is_dropped else captions[int(key)]])
                    assert not rows[~mask].any()
        return keys

    loader, resumed = (Loader("two", 8, caption_dropout=0.25, num_workers=workers) for workers in (2, 0))
    batches = iter(loader)
    early = dropped(itertools.islice(batches, 5))
    resumed.load_state_dict(loader.state_dict())
    late = dropped(batches)
    assert 15 <= len(early + late) <= 45 and dropped(resumed) == late
    loader.set_epoch(1)
    assert set(dropped(loader)) != {*early, *late} and dropped(Loader("two", 8)) == []
    Path("one/_shardencode/empty_prompt.safetensors").unlink()
    assert list(Dataset("two").empty_prompt) == ["two"]
    with pytest.raises(UsageError, match="one holds no empty prompt"):
        Loader("two", 8, caption_dropout=0.25)
