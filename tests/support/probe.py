"""An encoder whose right values are plain to see, and that misbehaves as the environment asks."""

import glob
import multiprocessing
import os
import signal
import time

import numpy as np
import torch

import shardencode


def _rank():
    """Its number in a Slurm step, or in a local launch, whose processes are named "rank N on DEVICE"."""
    return os.environ.get("SLURM_PROCID") or multiprocessing.current_process().name[5:6]


class Probe(shardencode.Encoder):
    filler: int = 0

    outputs = ("colour", "letters", "filler")

    def load(self, device):
        if ranks := int(os.environ.get("PROBE_RANKS", 0)):  # Wait until that many have loaded.
            open(f"loaded.{os.getpid()}", "w").close()
            while len(glob.glob("loaded.*")) < ranks:
                time.sleep(0.02)

    def prepare(self, sample):
        if sample.key == os.environ.get("PROBE_BUG_AT"):
            raise KeyError("a bug in prepare")
        if sample.key == os.environ.get("PROBE_CRASH_AT"):
            os.kill(os.getpid(), signal.Signals[os.environ.get("PROBE_CRASH_WITH", "SIGKILL")])
        if sample.key == os.environ.get("PROBE_NO_MEMORY_AT"):
            raise MemoryError
        mean = np.asarray(sample.image).reshape(-1, 3).mean(0, dtype=np.float32)
        return {"colour": mean, "letters": np.array(len(sample.text)), "key": sample.key}

    def encode(self, batch):
        keys = batch["key"]
        if len(keys) > int(os.environ.get("PROBE_FITS", len(keys))):
            raise torch.OutOfMemoryError("out of memory")
        if os.environ.get("PROBE_ENCODE_BUG_AT") in keys:
            raise RuntimeError("a bug in encode")
        if os.environ.get("PROBE_DIE_AT") in keys:
            time.sleep(0.2)  # So that the shards before it are committed.
            os.kill(os.getpid(), signal.SIGKILL)
        may_hold = os.environ.get("PROBE_HOLD_RANK") in (None, _rank())
        if may_hold and set(os.environ.get("PROBE_HOLD_AT", "").split()) & set(keys):
            with open(f"{os.environ['PROBE_GATE']}.waiting", "a") as file:
                print(os.getpid(), file=file)
            while not os.path.exists(os.environ["PROBE_GATE"]):
                time.sleep(0.05)
        slowness = 4 if os.environ.get("PROBE_SLOW_RANK") == _rank() else 1
        time.sleep(float(os.environ.get("PROBE_SECONDS", 0)) * slowness)
        colour = batch["colour"] * float(os.environ.get("PROBE_SCALE", 1))
        filler = batch["colour"][:, :1] + torch.arange(self.filler + 1)
        if "PROBE_SIGNS" in os.environ:  # Then no two ranks write the same bytes.
            filler = torch.full_like(filler, os.getpid())
        return {"colour": colour, "letters": batch["letters"] * 20, "filler": filler}


class RowProbe(Probe):
    outputs = ("colour",)

    def prepare(self, sample):
        row = np.array([sample.fields["label"], *sample.fields["values"]], np.float32)
        return {"colour": row, "letters": np.array(0), "key": sample.key}
