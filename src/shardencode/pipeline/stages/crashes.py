"""Finding the sample that ended a worker, so that the others go on."""

import contextlib
import logging
from collections.abc import Iterator

from shardencode.pipeline.runtime.workers import Ticket, WorkerDied, Workers
from shardencode.pipeline.stages.preparing import PreparedChunk, Skipped, out_of_memory
from shardencode.reasons import Obstacle
from shardencode.sample import Record

log = logging.getLogger(__name__)


@contextlib.contextmanager
def prepared(ticket: Ticket, records: list[Record], workers: Workers) -> Iterator[PreparedChunk]:
    """What the workers made of these records, even if one died of them."""
    try:
        with ticket() as chunk:
            yield chunk
    except WorkerDied as how:
        log.warning(
            "a worker ended with %s, so the samples %s to %s are tried one by one", how, records[0].key, records[-1].key
        )
        yield _one_by_one(records, workers)


def _one_by_one(records: list[Record], workers: Workers) -> PreparedChunk:
    chunk = PreparedChunk([], 0.0)
    for record in records:
        try:
            single: PreparedChunk = workers.alone([record])
            chunk.samples += single.samples
            chunk.seconds += single.seconds
            chunk.seen.found |= single.seen.found
            chunk.failure = single.failure
        except WorkerDied as how:
            if how.was_killed:  # No decoder does that. The kernel does, when memory runs out.
                chunk.failure = out_of_memory(f"the sample {record.key} ended a worker with SIGKILL twice")
            else:
                log.warning("the sample %s ends a worker with %s, and is skipped", record.key, how)
                reason = f"crashed a worker: it ended with {how}"
                chunk.samples.append(Skipped(record.key, reason, obstacle=Obstacle("crash")))
        if chunk.failure:
            break
    return chunk
