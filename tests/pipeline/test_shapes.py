"""Batches by shape, within bounds in bytes."""

import random

import numpy as np
import pytest
import torch

from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages import filling
from shardencode.pipeline.stages.preparing import Ready


@pytest.mark.parametrize("seed", range(5))
def test_batches_and_what_waits_are_bounded_in_bytes(monkeypatch, seed):
    monkeypatch.setattr(filling, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(filling, "_OPEN_BYTES", 9000)
    chance, batches, waiting = random.Random(seed), filling.OpenBatches(16, Device(torch.device("cpu"))), {}
    for number, size in enumerate(chance.choices([1, 2, 3, 30, 40, 50, 60, 100, 600], k=500)):
        waiting[number] = (array := np.full(size, number, np.int64)).nbytes
        sample = Ready(str(number), 0, {("e", None): array}, {}, None, 0, (), str(size))
        for batch in [*batches.add(sample), *(batches.rest() if number == 499 else ())]:
            rows = batch.inputs["e", None]
            assert (rows == torch.tensor(batch.numbers)[:, None]).all() and len(rows) <= 16
            assert rows.nbytes == sum(map(waiting.pop, batch.numbers)) and (rows.nbytes <= 4000 or len(rows) == 1)
        assert sum(waiting.values()) <= 9000
    assert not waiting
