import pytest
import torch
from support.commands import cli
from support.data import colour, members, probe, write_shards, write_tar
from torch.utils.data import DataLoader

from shardencode import Dataset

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
