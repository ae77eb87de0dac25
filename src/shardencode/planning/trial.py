"""Trying one sample as a worker would, without a rank."""

import faulthandler
import multiprocessing
import os
import threading
from collections.abc import Mapping

from shardencode.encoders.contract import Facts, LoadedEncoder
from shardencode.errors import BadSample, Error, Filtered, ShardFailed
from shardencode.job import Job
from shardencode.reasons import Reason
from shardencode.sample import Record, Sample, passed_through


class Trial:
    """It decodes what the encoders read. Only a user's own encoder is loaded, and on the CPU."""

    def __init__(self, job: Job, encoders: Mapping[str, Facts]) -> None:
        self._job, self._encoders, self._lock = job, encoders, threading.Lock()
        self._loaded: dict[str, LoadedEncoder] = {}

    def why_bad(self, record: Record) -> Reason | None:
        job = self._job
        if cause := record.problem or record.filtered:
            return cause if isinstance(cause, Reason) else Reason(cause)
        sample = Sample(record, job.source.decoding(job.run))
        try:
            for facts in self._encoders.values():
                if facts.settings.is_opaque:
                    self._prepare(facts, sample)
                    continue
                for kind, fields in facts.settings.reads():
                    if facts.pixels and facts.pixels.kind == kind:  # A clip may be too large at its own size.
                        sample.pixels(facts.pixels)
                    elif kind:
                        _ = sample.decoder(kind, fields).value
            for stored in job.fields:
                if stored.value.startswith("input."):
                    passed_through(sample, stored.value, stored.dtype, stored.default)
        except (BadSample, Filtered) as bad:
            return bad.reason if str(bad) else Reason("rejected by an encoder")
        except MemoryError:
            raise ShardFailed(f"there was too little memory for the sample {record.key}.") from None
        return None

    def survives(self, record: Record) -> bool:
        """Whether a process lives through it, be the sample good or bad."""
        process = multiprocessing.get_context("fork").Process(target=self._try_and_end, args=[record])
        process.start()
        process.join(self._job.run.stall_seconds)
        process.kill()
        return process.exitcode == 0

    def _try_and_end(self, record: Record) -> None:
        faulthandler.disable()
        try:
            if any(facts.settings.is_opaque for facts in self._encoders.values()):
                import torch

                torch.set_num_threads(1)  # The parent's threads are not in a forked process.
            self.why_bad(record)
        finally:  # A rank names an exception better.
            os._exit(0)

    def _prepare(self, facts: Facts, sample: Sample) -> None:
        """Only a user's own encoder knows what it needs of a sample, and it may need its model to tell."""
        import torch

        name = facts.name
        try:
            with self._lock:
                if name not in self._loaded:
                    self._loaded[name] = facts.settings.load(facts, torch.device("cpu"))
                self._loaded[name].prepare(sample)
        except (BadSample, Filtered, Error, MemoryError):
            raise
        except Exception as error:
            raise ShardFailed(f"encoders.{name} failed on the sample {sample.key}: {error!r}") from None
