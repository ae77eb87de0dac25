"""The first stage: shard after shard, as chunks of records."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardencode.errors import ShardFailed
from shardencode.job import Job
from shardencode.media.kinds import KINDS
from shardencode.pipeline.events import Begin, EncodeAgain, End, Intake, Repeats
from shardencode.pipeline.reuse import Reuse
from shardencode.planning.input import Input
from shardencode.reasons import Reason, over_limit
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart

_CHUNK_RECORDS = 16
_CHUNK_BYTES = 2 << 20


@dataclass
class Chunk:
    """What one worker gets at a time."""

    records: list[Record] = field(default_factory=list)  # Of one shard.
    nbytes: int = 0  # Of their fields.


def read_shards(
    job: Job, input: Input, shards: Iterable[Shard], repeats: Repeats, reuse: Reuse | None = None
) -> Iterator[Begin | Chunk | End]:
    allowance = job.run.sample_limit
    restarted: dict[int, tuple[Iterator[Record | Restart], Counter[str]]] = {}  # A source goes on after its Restart.
    for shard in repeats.before(shards):
        notes = Counter[str]()
        rest = restarted.pop(shard.number, None)
        records, notes = rest or (input.read(shard, job.run, notes), notes)
        begin, read = Begin(shard, reuse.open(shard) if reuse else None), Intake(input.checksums(shard))
        failure: ShardFailed | EncodeAgain | None = None
        yield begin
        start = time.perf_counter()
        try:
            for chunk in _chunks(job, records, begin, read, allowance):
                read.seconds += time.perf_counter() - start
                yield chunk
                start = time.perf_counter()
        except ShardFailed as cause:
            failure = cause
        except EncodeAgain:
            restarted[shard.number], failure = (records, notes), EncodeAgain()
            repeats.add(begin)
        read.seconds += time.perf_counter() - start
        read.notes = notes.copy()
        del records, rest  # Ends the download of a shard that was not read to its end.
        yield End(read, failure)
        if allowance and shard.number not in restarted and not (allowance := allowance - read.count):
            return


def _chunks(
    job: Job, records: Iterator[Record | Restart], begin: Begin, read: Intake, allowance: int | None
) -> Iterator[Chunk]:
    """This counts them in `read`."""
    # A worker holds a chunk's results at once, and one clip may have 100 MB.
    size = 1 if KINDS[job.source.kind].has_frames else min(_CHUNK_RECORDS, job.run.batch_size)
    chunk, seen = Chunk(), set[str]()
    for record in records:
        if isinstance(record, Restart):
            raise EncodeAgain
        read.checksums.add(record)
        nbytes = record.nbytes
        record.problem = record.problem or _key_problem(job, record.key, nbytes, seen)
        if record.problem:
            record.fields = {}
        else:
            seen.add(record.key)
            chunk.nbytes += nbytes
            if begin.old and not record.filtered:
                record.copies = begin.old.find(record)
        read.count += 1
        chunk.records.append(record)
        if read.count == allowance or begin.dropped.is_set():
            read.position = record.position
            break
        if len(chunk.records) >= size or chunk.nbytes >= _CHUNK_BYTES:
            yield chunk
            chunk = Chunk()
    if chunk.records:
        yield chunk


def _key_problem(job: Job, key: str, nbytes: int, seen: set[str]) -> Reason | str | None:
    if not key:
        return "empty key"
    if key in seen:
        return "repeated key: an earlier sample of the shard has it"
    if nbytes > job.run.max_sample_mb << 20:
        return over_limit("max_sample_mb", f"sample too large: its {nbytes:,} bytes are over")
    return job.sink.key_problem(key)
