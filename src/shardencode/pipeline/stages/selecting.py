"""A selection's one stage between reading and writing. It takes no worker, no device and no torch."""

from collections.abc import Callable, Iterable

from shardencode.errors import BadSample, Filtered
from shardencode.pipeline.events import Begin, Encoded, End, Tally
from shardencode.pipeline.stages.filtering import FieldsSeen, FilterCheck, apply_filters, too_many_bad
from shardencode.pipeline.stages.finishing import Finishers
from shardencode.pipeline.stages.reading import Chunk
from shardencode.pipeline.work import Work
from shardencode.sample import Sample


def select_samples(
    events: Iterable[Begin | Chunk | End],
    work: Work,
    finishers: Finishers,
    filter_check: FilterCheck,
    beat: Callable[[], None],
) -> set[int]:
    """It returns the numbers of the shards that turned out to be this rank's."""
    job, filters, begun = work.setup.job, work.setup.input.filters, set[int]()
    decoding = job.source.decoding(job.run)
    for event in events:
        beat()
        if isinstance(event, Begin):
            begin, tally, seen, kept = event, Tally(), FieldsSeen(), list[str]()
            if is_ours := work.may_begin(begin.shard):
                begun.add(begin.shard.number)
                hand_on = finishers.begin(begin, None)
            else:
                begin.dropped.set()
        elif not is_ours:
            continue
        elif isinstance(event, Chunk):
            for record in event.records:
                place = len(kept) + len(tally.lacking)
                try:
                    apply_filters(filters, record, Sample(record, decoding), seen)
                    kept.append(record.key)
                except Filtered as why:
                    tally.filtered.append((record.key, str(why)))
                    tally.lacking.append(place)
                except BadSample as bad:
                    tally.skipped.append((record.key, str(bad)[:500]))
                    tally.lacking.append(place)
                    tally.obstacles |= {record.key: bad.reason.obstacle} if bad.reason.obstacle else {}
        else:
            filter_check.note(seen)
            if not (event.failure or begin.dropped.is_set()):
                filter_check.check(begin.shard, event.read)
            failure = event.failure or too_many_bad(tally, event.read.count, job.run)
            if kept and not failure:
                hand_on(Encoded(kept, list(range(len(kept))), [], event.read.position, {}, float, dict, 0))
            hand_on(End(event.read, failure, tally))
    return begun
