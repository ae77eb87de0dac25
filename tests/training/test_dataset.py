import shutil

import pytest
import torch
from botocore.exceptions import EndpointConnectionError
from support.commands import cli
from support.data import colour, members, probe, write_shards, write_tar
from support.outputs import numbered_job
from torch.utils.data import DataLoader

from shardencode import Dataset
from shardencode.storage import retry, s3_client

KEYS = [f"{number:06d}" for number in range(21)] + ["extra"]


@pytest.fixture
def finished(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=3, each=7)
    write_tar(source / "00003.tar", [])
    write_tar(source / "00004.tar", members("extra", 99))
    cli("run", *probe(source, out))
    return out


def keys(samples):
    return [sample["__key__"] for sample in samples]


def test_it_gives_length_fields_recipe_and_tensors(finished):
    dataset = Dataset(finished, fields=["probe.colour"])
    assert len(dataset) == 22 and keys(dataset) == KEYS and dataset.recipe["encoders.probe.type"] == "Probe"
    assert dataset.fields == {"probe.colour": {"kind": "array", "dtype": "float32", "shape": [3]}}
    batch = next(iter(DataLoader(dataset, batch_size=4, collate_fn=dataset.collate)))
    assert batch["probe.colour"].equal(torch.tensor([colour(n) for n in range(4)]).float()) and len(batch) == 2
    assert Dataset(finished, fields="probe.colour").fields == dataset.fields
    with pytest.raises(TypeError, match="has no index"):
        dataset[0]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("ranks", "workers", "seed"), [(1, 2, None), (3, 2, 5), (4, 0, 5), (30, 0, None), (2, 3, 0)])
def test_ranks_and_workers_share_the_samples_exactly(finished, ranks, workers, seed):
    datasets = [Dataset(finished, rank=rank, world_size=ranks, seed=seed, shuffle_buffer=3) for rank in range(ranks)]
    parts = [keys(DataLoader(dataset, batch_size=None, num_workers=workers)) for dataset in datasets]
    assert sorted(key for part in parts for key in part) == KEYS
    assert list(map(len, parts)) == list(map(len, datasets)) and max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_seed_and_the_epoch_decide_the_order(finished):
    dataset = Dataset(finished, seed=1)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    first = keys(loader)
    assert first == keys(Dataset(finished, seed=1)) != keys(Dataset(finished, seed=2)) and first != KEYS
    dataset.set_epoch(1)
    assert first != keys(loader) and sorted(first) == sorted(keys(loader))


def test_s3_works_in_workers(source, bucket):
    cli("run", *probe(source, f"{bucket.url}/out"))
    assert sorted(keys(DataLoader(Dataset(f"{bucket.url}/out"), batch_size=None, num_workers=2))) == KEYS[:15]


def test_an_unfinished_or_damaged_output_is_refused(source, out):
    cli("run", *probe(source, out, "--start-shard", 1))
    with pytest.raises(Exception, match="2 of 3 shards are not done"):
        Dataset(out)
    assert keys(Dataset(out, allow_unfinished=True)) == KEYS[5:10]
    (out / "00001.tar").write_bytes((out / "00001.tar").read_bytes()[:3072] + bytes(1024))
    with pytest.raises(Exception, match=r"00001\.tar has 4,096 bytes"):
        list(Dataset(out, allow_unfinished=True))


def test_ranks_with_seeds_of_their_own_share_the_samples_exactly(finished):
    firsts = set()
    for epoch in range(4):
        datasets = [Dataset(finished, rank=rank, world_size=3, seed=100 + rank) for rank in range(3)]
        for dataset in datasets:
            dataset.set_epoch(epoch)
        assert sorted(key for dataset in datasets for key in keys(dataset)) == KEYS
        firsts.add(frozenset(keys(datasets[0])))
    assert len(firsts) > 1


@pytest.mark.parametrize("can_seek", [True, False])
def test_ranks_that_saw_different_shards_finish_repeat_nothing_and_drop_no_common_one(tmp_path, monkeypatch, can_seek):
    job, datasets = numbered_job(tmp_path, "webdataset", [7] * 5), []
    monkeypatch.setattr("shardencode.training.dataset._LARGE_SHARD", 0)
    for rank, shards in enumerate([(2, 3), (0, 0), (1, 1)]):
        cli("run", *job, "--start-shard", shards[0], "--end-shard", shards[1])
        if not can_seek:
            shutil.rmtree("out/_shardencode/index")
        datasets.append(Dataset("out", rank=rank, world_size=3, seed=0, allow_unfinished=True))
    parts = [[sample["n"] for sample in dataset] for dataset in datasets]
    given = [number for part in parts for number in part]
    assert len(given) == len(set(given)) and set(given) >= set(range(14, 28))
    assert list(map(len, parts)) == list(map(len, datasets))
    if can_seek:
        lengths = [len(Dataset("out", rank=rank, world_size=3, allow_unfinished=True)) for rank in range(3)]
        assert sorted(lengths) == [9, 9, 10]


def test_a_worker_that_starts_during_an_outage_waits_for_its_end(source, bucket, monkeypatch):
    cli("run", *probe(source, f"{bucket.url}/out"))
    dataset, refusals, request = Dataset(f"{bucket.url}/out"), iter(range(6)), s3_client.Client.request

    def unreachable_at_first(client, operation, **arguments):
        if next(refusals, None) is not None:
            raise EndpointConnectionError(endpoint_url=bucket.endpoint)
        return request(client, operation, **arguments)

    def as_a_new_process(_):
        s3_client._ANSWERED.clear()
        monkeypatch.setattr(s3_client.Client, "request", unreachable_at_first)
        monkeypatch.setattr(retry.random, "uniform", lambda *_: 0)

    assert keys(DataLoader(dataset, batch_size=None, num_workers=1, worker_init_fn=as_a_new_process)) == KEYS[:15]


def test_it_gets_by_without_shared_memory(finished, monkeypatch):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    dataset = Dataset(finished, seed=1)
    loader = DataLoader(dataset, 22, num_workers=1, collate_fn=dataset.collate, persistent_workers=True, timeout=30)
    (first,) = loader
    dataset.set_epoch(1)
    (second,) = loader
    assert first["__key__"] != second["__key__"]
    assert second["probe.colour"].tolist() == [colour(int(key.replace("extra", "99"))) for key in second["__key__"]]
