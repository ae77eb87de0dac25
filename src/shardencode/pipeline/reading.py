"""The first stage: shard after shard, as chunks of records."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardencode.errors import ShardFailed
from shardencode.job import Job
from shardencode.pipeline.events import Begin, End, ShardRun, StartOver
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart

_CHUNK_RECORDS = 16
_CHUNK_BYTES = 2 << 20


@dataclass
class Chunk:
    records: list[Record] = field(default_factory=list)
    nbytes: int = 0


def read_shards(job: Job, shards: Iterable[Shard]) -> Iterator[Begin | Chunk | StartOver | End]:
    allowance = job.run.sample_limit
    for shard in shards:
        run = ShardRun(shard)
        yield Begin(run)
        start = time.perf_counter()
        for event in _read_shard(job, run, allowance):
            run.seconds["read"] += time.perf_counter() - start
            yield event
            start = time.perf_counter()
        if allowance is not None and isinstance(event, End) and not (allowance := allowance - event.read):
            return


def _read_shard(job: Job, run: ShardRun, allowance: int | None) -> Iterator[Chunk | StartOver | End]:
    end, chunk = End(0, 1.0, Counter(), None), Chunk()
    seen: set[str] = set()
    try:
        for record in job.source.read(run.shard, job.run, end.notes):
            if isinstance(record, Restart):
                end.read, chunk, seen = 0, Chunk(), set()
                yield StartOver()
                continue
            if not record.key.isascii():  # File names need not be valid UTF-8.
                record.key = record.key.encode("utf-8", "backslashreplace").decode()
            record.problem = record.problem or _key_problem(job, record, seen)
            if record.problem:
                record.drop_fields()
            else:
                seen.add(record.key)
            end.read += 1
            chunk.records.append(record)
            chunk.nbytes += record.nbytes
            if end.read == allowance or run.is_void:
                end.position = record.position
                break
            if len(chunk.records) >= min(_CHUNK_RECORDS, job.run.batch_size) or chunk.nbytes >= _CHUNK_BYTES:
                yield chunk
                chunk = Chunk()
        if chunk.records:
            yield chunk
    except ShardFailed as failure:
        end.failure = failure
    yield end


def _key_problem(job: Job, record: Record, seen: set[str]) -> str | None:
    if not record.key:
        return "empty key"
    if record.key in seen:
        return "repeated key: an earlier sample of the shard has it"
    if record.nbytes > job.run.max_sample_mb << 20:
        return f"sample too large: its {record.nbytes:,} bytes are over run.max_sample_mb"
    return job.sink.key_problem(record.key)
