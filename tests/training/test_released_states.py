"""What d6001d0 stored, and its Loader saved."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from support.data import ROOT

from shardencode import Dataset, Loader


@pytest.fixture(autouse=True)
def released(in_own_folder):
    with tarfile.open(ROOT / "tests/data/released/d6001d0-training.tar.xz") as archive:
        archive.extractall(filter="data")


def resumed(state, rank, ranks, batch_size, **more):
    loader = Loader("cache", batch_size, seed=7, rank=rank, world_size=ranks, **more)
    loader.load_state_dict(state)
    return loader


def test_a_state_gives_the_batches_that_its_release_gave():
    *midway, ended = json.loads(Path("states.json").read_text())
    for case in midway:
        ranks, batch_size, _ = case["state"]["legs"][-1]
        for rank, rest in enumerate(case["rest"]):
            loader = resumed(case["state"], rank, ranks, batch_size)
            assert next(iter(loader))["__key__"] == rest[0]
            loader = resumed(loader.state_dict(), rank, ranks, batch_size)
            assert [batch["__key__"] for batch in loader] == rest[1:] and loader.epoch == 3
        keys = [key for batch in resumed(case["state"], 0, 1, 5, drop_last=False) for key in batch["__key__"]]
        assert len(keys) == len(set(keys)) == 210 - sum(a * b * c for a, b, c in case["state"]["legs"])
        assert set(keys) > {key for rest in case["rest"] for batch in rest for key in batch}
    loader = resumed(ended["state"], 0, 2, 4)
    assert loader.epoch == 3 and len(list(loader)) == len(loader)


def test_its_cache_gives_scaled_latents():
    batch = next(iter(Loader("cache", 4, latents="mean")))
    torch.testing.assert_close(batch["vae.latents"], (batch["mean"] - 0.1159) * 0.3611)


def test_its_csv_cells_were_not_escaped_and_are_read_as_they_are():
    assert [sample["txt"] for sample in Dataset("csv")][:3] == ["=1+1", "'=1", "a cat"]
