"""An encoder whose right values are plain to see, and that misbehaves as the environment asks."""

import os
import signal
import time

import numpy as np
import torch

import shardencode


class Probe(shardencode.Encoder):
    filler: int = 0

    outputs = ("colour", "letters", "filler")

    def prepare(self, sample):
        if sample.key == os.environ.get("PROBE_BUG_AT"):
            raise KeyError("a bug in prepare")
        if sample.key == os.environ.get("PROBE_CRASH_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        mean = np.asarray(sample.image).reshape(-1, 3).mean(0, dtype=np.float32)
        return {"colour": mean, "letters": np.array(len(sample.text)), "key": sample.key}

    def encode(self, batch):
        keys = batch["key"]
        if len(keys) > int(os.environ.get("PROBE_FITS", len(keys))):
            raise torch.OutOfMemoryError("out of memory")
        if os.environ.get("PROBE_ENCODE_BUG_AT") in keys:
            raise RuntimeError("a bug in encode")
        if set(os.environ.get("PROBE_HOLD_AT", "").split()) & set(keys):
            with open(f"{os.environ['PROBE_GATE']}.waiting", "a") as file:
                print(os.getpid(), file=file)
            while not os.path.exists(os.environ["PROBE_GATE"]):
                time.sleep(0.05)
        time.sleep(float(os.environ.get("PROBE_SECONDS", 0)))
        colour = batch["colour"] * float(os.environ.get("PROBE_SCALE", 1))
        filler = batch["colour"][:, :1] + torch.arange(self.filler + 1)
        return {"colour": colour, "letters": batch["letters"] * 20, "filler": filler}


class RowProbe(Probe):
    outputs = ("colour",)

    def prepare(self, sample):
        row = np.array([sample.fields["label"], *sample.fields["values"]], np.float32)
        return {"colour": row, "letters": np.array(0), "key": sample.key}
