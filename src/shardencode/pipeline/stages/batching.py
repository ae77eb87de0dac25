"""The second and third stages: chunks go to the workers, and come back in order as batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from shardencode.errors import ShardFailed
from shardencode.options import RunOptions
from shardencode.pipeline.events import Batch, Begin, End, Tally
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.runtime.workers import Ticket, Workers
from shardencode.pipeline.stages.crashes import prepared
from shardencode.pipeline.stages.filling import OpenBatches
from shardencode.pipeline.stages.filtering import FilterCheck, too_many_bad
from shardencode.pipeline.stages.preparing import Skipped
from shardencode.pipeline.stages.reading import Chunk


def submit_chunks(events: Iterable[Begin | Chunk | End], workers: Workers) -> Iterator[Begin | Ticket | End]:
    for event in events:
        if isinstance(event, Chunk):
            yield partial(prepared, workers.submit(event.records), event.records, workers)
        else:
            yield event


def collect_batches(
    events: Iterable[Begin | Ticket | End],
    options: RunOptions,
    device: Device,
    filter_check: FilterCheck,
    beat: Callable[[], None],
) -> Iterator[Begin | Batch | End]:
    failure: ShardFailed | None = None
    for event in events:
        beat()
        if isinstance(event, Begin):
            begin, tally, failure = event, Tally(), None
            batches, places = OpenBatches(options.batch_size, device), itertools.count()
            yield event
        elif isinstance(event, End):
            if not (event.failure or failure or begin.dropped.is_set()):
                filter_check.check(begin.shard, event.read)
            cause = event.failure or failure or too_many_bad(tally, event.read.count, options)
            yield from () if cause else batches.rest()
            yield replace(event, failure=cause, tally=tally)
        else:
            with event() as chunk:
                tally.seconds += chunk.seconds
                failure = failure or chunk.failure
                filter_check.note(chunk.seen)
                for sample, place in zip(() if failure else chunk.samples, places, strict=False):
                    if sample.amounts:
                        tally.amounts.update(sample.amounts)
                    if isinstance(sample, Skipped):
                        (tally.filtered if sample.is_filtered else tally.skipped).append((sample.key, sample.reason))
                        tally.lacking.append(place)
                        if sample.obstacle:
                            tally.obstacles[sample.key] = sample.obstacle
                        continue
                    tally.origins.append(sample.origins)
                    if sample.old_rows:
                        tally.copied.update(sample.old_rows.keys())
                    if sample.notes:
                        tally.notes += sample.notes
                    for name, shape, cropped in sample.buckets:
                        tally.buckets[name]["x".join(map(str, shape))] += 1
                        tally.cropped[name] += cropped
                    yield from batches.add(sample)
                batches.copy_rows()
