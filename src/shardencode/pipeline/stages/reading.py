"""The first stage: shard after shard, as chunks of records."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardencode.errors import ShardFailed
from shardencode.job import Job
from shardencode.pipeline.events import Begin, End, ShardRun, StartOver
from shardencode.planning.input import Input
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart
from shardencode.sources.join.tables import JoinedRecord

_CHUNK_RECORDS = 16
_CHUNK_BYTES = 2 << 20


@dataclass
class Chunk:
    """What one worker gets at a time."""

    records: list[Record] = field(default_factory=list)  # Of one shard.
    nbytes: int = 0  # Of their fields.


def read_shards(job: Job, input: Input, shards: Iterable[Shard]) -> Iterator[Begin | Chunk | End]:
    allowance = job.run.sample_limit
    for shard in shards:
        notes = Counter[str]()
        records, run = input.read(shard, job.run, notes), None
        while run is None or run.starts_over:
            run, end = ShardRun(shard), End(0, 1.0, notes, None)
            yield Begin(run)
            start = time.perf_counter()
            for chunk in _chunks(job, records, run, end, allowance):
                run.seconds["read"] += time.perf_counter() - start
                yield chunk
                start = time.perf_counter()
            run.seconds["read"] += time.perf_counter() - start
            end.notes = notes.copy()
            yield end
        del records  # Ends the download of a shard that was not read to its end.
        if allowance is not None and not (allowance := allowance - end.read):
            return


def _chunks(
    job: Job, records: Iterator[Record | Restart], run: ShardRun, end: End, allowance: int | None
) -> Iterator[Chunk]:
    """This fills in `end`."""
    chunk, seen = Chunk(), set[str]()
    try:
        for record in records:
            if isinstance(record, Restart):
                run.starts_over, end.failure = True, StartOver()
                return
            if isinstance(record, JoinedRecord):
                run.joined.add(record.key, record.row)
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


def _key_problem(job: Job, record: Record, seen: set[str]) -> str | None:
    if not record.key:
        return "empty key"
    if record.key in seen:
        return "repeated key: an earlier sample of the shard has it"
    if record.nbytes > job.run.max_sample_mb << 20:
        return f"sample too large: its {record.nbytes:,} bytes are over run.max_sample_mb"
    return job.sink.key_problem(record.key)
