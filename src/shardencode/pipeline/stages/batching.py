"""The second and third stages: chunks go to the workers, and come back in order as batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from shardencode.errors import ShardFailed
from shardencode.options import RunOptions
from shardencode.pipeline.events import Batch, Begin, End, ShardRun
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.runtime.workers import Ticket, Workers
from shardencode.pipeline.stages.crashes import redeemed
from shardencode.pipeline.stages.filling import Fillings
from shardencode.pipeline.stages.filtering import Lookout
from shardencode.pipeline.stages.preparing import Skipped
from shardencode.pipeline.stages.reading import Chunk
from shardencode.sample import reasons


def submit_chunks(events: Iterable[Begin | Chunk | End], workers: Workers) -> Iterator[Begin | Ticket | End]:
    for event in events:
        if isinstance(event, Chunk):
            yield partial(redeemed, workers.submit(event.records), event.records, workers)
        else:
            yield event


def collect_batches(
    events: Iterable[Begin | Ticket | End],
    options: RunOptions,
    device: Device,
    lookout: Lookout,
    beat: Callable[[], None],
) -> Iterator[Begin | Batch | End]:
    failure: ShardFailed | None = None
    for event in events:
        beat()
        if isinstance(event, Begin):
            run, failure, fillings, places = event.run, None, Fillings(options.batch_size, device), itertools.count()
            yield event
        elif isinstance(event, End):
            run.read, run.position = event.read, event.position
            run.notes += event.notes
            if not (event.failure or failure or run.is_void):
                lookout.check(run)
            event.failure = event.failure or failure or _too_many_bad(run, options)
            yield from () if event.failure else fillings.rest()
            yield event
        else:
            with event() as chunk:
                run.seconds["prepare"] += chunk.seconds
                run.checksum.update(chunk.checksums)
                failure = failure or chunk.failure
                lookout.note(chunk.seen)
                for sample, place in zip(() if failure else chunk.samples, places, strict=False):
                    if isinstance(sample, Skipped):
                        (run.filtered if sample.is_filtered else run.skipped).append((sample.key, sample.reason))
                        run.lacking.append(place)
                        continue
                    if sample.notes:
                        run.notes += sample.notes
                    for name, (height, width), cropped in sample.buckets:
                        run.buckets[name][f"{height}x{width}"] += 1
                        run.cropped[name] += cropped
                    yield from fillings.add(sample)
                fillings.copy_rows()


def _too_many_bad(run: ShardRun, options: RunOptions) -> ShardFailed | None:
    bad = len(run.skipped)
    if bad <= options.max_bad_samples or bad <= options.max_bad_fraction * run.read:
        return None
    reason, count = reasons(run.skipped).most_common(1)[0]
    key, example = next(skip for skip in run.skipped if skip[1].startswith(reason))
    return ShardFailed(
        f'{bad:,} of its {run.read:,} samples are bad. The commonest reason is "{reason}" ({count:,}), '
        f"for example in sample {key}{example.removeprefix(reason)}.\n"
        "Correct that, or raise run.max_bad_fraction to go on without them."
    )
