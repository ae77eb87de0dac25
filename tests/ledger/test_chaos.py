"""Two runs at once, whose ranks write differing bytes and are killed, while the input comes, goes and changes.

Stale shards copy values from files that rivals replace, and the runs disagree about a filter.
"""

import contextlib
import functools
import io
import json
import os
import random
import signal
import tarfile
import time

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.cases import tar
from support.commands import cli, die_at_step, finish, sets, start, task_of_step
from support.data import colour, members, probe
from support.outside import Outside

import shardencode
from shardencode import sinks

SHARDS, LEAST_SAMPLES = 4, 2
FIELDS = {"output__fields__colour": "probe.colour", "output__fields__signature": "probe.filler"}
FIELDS |= {"encoders__text__type": "support.counting:Letters", "output__fields__length": "text.length"}
FILTER = sets(filters__few__field="key", filters__few__exclude=f"k{LEAST_SAMPLES}")
NO_FILTER = sets(filters__few=False)


class Scratch:
    """A folder of links to tars on a disk that cannot be trusted."""

    def __init__(self, folder, chance):
        self.links, self._disk, self._chance = folder / "in", folder / "disk", chance
        self._numbers = {}
        self.links.mkdir()
        self._disk.mkdir()
        for shard in range(SHARDS):
            self.replace(shard)
            (self.links / f"{shard}.tar").symlink_to(self._disk / f"{shard}.tar")

    def disturb(self):
        event = self._chance.choice([self.vanish, self.restore, self.replace, self.edit, self.edit, self.cut])
        event(self._chance.randrange(SHARDS))

    def vanish(self, shard):
        (self._disk / f"{shard}.tar").unlink(missing_ok=True)

    def replace(self, shard):
        self._numbers[shard] = self._chance.sample(range(60_000), LEAST_SAMPLES + self._chance.randrange(2))
        self.restore(shard)

    def edit(self, shard):
        """One sample is new, and the others swap places."""
        self._numbers[shard] = [self._chance.randrange(60_000), *self._numbers[shard][:0:-1]]
        self.restore(shard)

    def edit_in_place(self, shard):
        """The others keep their keys, on which an own encoder's values may depend, so they can be copied."""
        self._numbers[shard][0] = self._chance.randrange(60_000)
        self.restore(shard)

    def cut(self, shard):
        self.restore(shard, 1100)

    def restore(self, shard, size=None):
        data = tar([member for at, n in enumerate(self._numbers[shard]) for member in members(f"k{at}", n)])
        (self._disk / "new").write_bytes(data[:size])
        (self._disk / "new").replace(self._disk / f"{shard}.tar")

    def values(self):
        return [(colour(n), len(f"caption {n}")) for shard in range(SHARDS) for n in self._numbers[shard]]


def is_whole(name, data):
    if name.endswith(".tar"):
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            return len(archive.getnames()) >= 2 * LEAST_SAMPLES and data.endswith(bytes(1024))
    if name.endswith(".parquet"):
        return len(pq.read_table(io.BytesIO(data), use_threads=False)) >= LEAST_SAMPLES
    if name.endswith(".npy"):
        return np.load(io.BytesIO(data)).size > 0
    if name.endswith(".json"):
        return len(json.loads(data)) >= LEAST_SAMPLES
    return data.endswith(b"\n") and data.count(b"\n") >= LEAST_SAMPLES


def check(outside, finished):
    """`finished` gathers the files that a receipt has named, and that every version of their shard has."""
    for receipt in outside.true_receipts():
        finished.update(file["name"] for file in receipt["files"] if f"/k{LEAST_SAMPLES}." not in file["name"])
    for name in finished:
        assert (data := outside.read(name)) and is_whole(name, data), name


def start_run(arguments, chance, job, *, is_doomed):
    count, style, ranks = chance.randint(1, 2), chance.choice(["step", "step", "fixed"]), []
    arguments = [*arguments, *chance.choice([NO_FILTER, NO_FILTER, FILTER])]
    for rank in range(count):
        env = {"PROBE_SIGNS": "1", "PROBE_SECONDS": chance.choice(["0", "0.02", "0.1"])}
        env |= task_of_step(rank, count, job) if style == "step" else {}
        more = ["--rank", f"{rank}/{count}"] if style == "fixed" else []
        # A step's rank 0 lives to publish its list, since the others would wait long for it.
        soonest = 24 if style == "step" and count > 1 and not rank else 0
        before = functools.partial(die_at_step, soonest + chance.randrange(70)) if chance.random() < 0.5 else None
        if is_doomed and rank == count - 1:
            before = functools.partial(die_at_step, chance.randrange(4, 16))
        ranks.append(start("run", *arguments, *more, before=before, env=env))
    return ranks


def rounds():
    """Unless more are asked for, each type of output runs once, in a folder or on S3 by turns."""
    places = ["folder", "seaweed"]
    if count := int(os.environ.get("CHAOS_ROUNDS", 0)):
        return [(place, seed) for seed in range(count) for place in places]
    return [(places[seed % 2], seed) for seed in range(len(sinks.TYPES))]


@pytest.mark.parametrize(("place", "seed"), rounds(), indirect=["place"])
def test_chaos_never_costs_finished_work(tmp_path, place, seed):
    chance, outside, finished, codes = random.Random(seed), Outside(place), set(), []
    scratch, sink = Scratch(tmp_path, chance), sorted(sinks.TYPES)[seed % len(sinks.TYPES)]
    arguments = probe(scratch.links, place, output__type=sink, run__workers=0, run__batch_size=1, **FIELDS)
    cli("prepare", *arguments)
    for wave in range(3):
        ranks = start_run(arguments, chance, 2 * wave, is_doomed=not wave)
        ranks += start_run(arguments, chance, 2 * wave + 1, is_doomed=False)
        events = sorted(time.monotonic() + chance.uniform(0.1, 1.5) for _ in range(2))
        while any(rank.is_alive() for rank in ranks):
            check(outside, finished)
            if events and time.monotonic() > events[0]:
                del events[0]
                scratch.disturb()
                if finished and (victim := ranks[-1]).is_alive() and chance.random() < 0.3:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim.pid, chance.choice([signal.SIGKILL, signal.SIGTERM]))
            time.sleep(0.1)
        codes += [finish(rank) for rank in ranks]
        check(outside, finished)
        for _ in range(2):
            scratch.disturb()

    # With rivals a shard may end up encoded whole, so only the last change must be met by copying.
    for change, has_rivals in ((scratch.restore, False), (scratch.edit, True), (scratch.edit_in_place, False)):
        for shard in range(SHARDS):
            change(shard)
        if has_rivals:  # Every shard now has values to copy, whatever chance has brought so far.
            codes += map(
                finish,
                start_run(arguments, chance, 6, is_doomed=False) + start_run(arguments, chance, 7, is_doomed=False),
            )
        cli("run", *arguments, *NO_FILTER)
        check(outside, finished)
        assert [(s["colour"].tolist(), s["length"].item()) for s in shardencode.Dataset(place)] == scratch.values()
    assert all(receipt.get("copied") for receipt in outside.true_receipts())
    named = {file["name"] for receipt in outside.true_receipts() for file in receipt["files"]}
    assert outside.data_files().keys() - {"README.md"} == named
    cli("verify", place, "--deep", "--repair")
    assert not outside.temporary_files() and -signal.SIGKILL in codes
    with open(os.environ["TEST_PROCESS_LOG"]) as log:
        assert "Traceback" not in log.read()
