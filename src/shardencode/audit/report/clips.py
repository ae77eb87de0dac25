"""For an output of video: a strip of frames for each bucket."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardencode.audit.report.latents import LatentDecoder
from shardencode.audit.report.samples import caption_of, jpeg_of, samples_at
from shardencode.audit.survey import Survey
from shardencode.errors import BadSample, Error, Filtered
from shardencode.ledger.records import Receipt
from shardencode.media.kinds import KINDS
from shardencode.media.pixels import Pixels
from shardencode.sample import Sample
from shardencode.wording import printable

_BUCKETS, _DECODED, _FRAMES = 32, 4, 6
_MOST_OPENED = 2000  # Videos, in search of one of each bucket.
_DECODED_LATENTS = 3  # These VAEs are causal, so a clip's start decodes by itself. All of it takes a CPU an hour.


class Strip(NamedTuple):
    """One clip."""

    bucket: str  # Its frames, height and width.
    key: str  # Cut to a length that fits.
    caption: str  # Likewise, or empty.
    frames: list[str]  # JPEGs in base64, at even steps.
    decoded: list[str]  # The same frames from its stored latents, or none.


def strips(survey: Survey, receipts: list[Receipt], decoder: LatentDecoder | None) -> list[Strip] | str | None:
    """Or why there are none. `receipts` are those of all of the chain. None if no encoder has a view of clips."""
    published = survey.chain.merged("encoders")
    views = {name: Pixels.from_json(facts["pixels"]) for name, facts in published.items() if "pixels" in facts}
    names = (name for name in ([decoder.encoder] if decoder else views) if KINDS[views[name].kind].has_frames)
    if not (name := next(names, None)):
        return None
    view, found = views[name], list[Strip]()
    try:
        for number, row, sample in _one_of_each_bucket(survey, receipts, name, view):
            clip, decoded = sample.pixels(view), np.empty(0)
            bucket = " x ".join(map(str, clip.shape[:3]))
            if decoder and len(found) < _DECODED:
                ((_, stored),) = survey.chain.reader(survey.chain.done[number], [decoder.field]).rows([row])
                decoded = decoder(stored[decoder.field][:, :_DECODED_LATENTS])
                clip = clip[: len(decoded)]
            found.append(Strip(bucket, printable(sample.key[:200]), caption_of(sample), _some(clip), _some(decoded)))
    except (Error, BadSample) as error:
        return f"The samples could not be read: {error}"
    return found


def _one_of_each_bucket(
    survey: Survey, receipts: list[Receipt], encoder: str, view: Pixels
) -> Iterator[tuple[int, int, Sample]]:
    """The commonest buckets, each with a shard's number and a row in that."""
    chain, allowance = survey.chain, _MOST_OPENED
    by_shard = {r["number"]: r["buckets"][encoder] for r in receipts if encoder in r.get("buckets", ())}
    by_shard = {number: own for number, own in by_shard.items() if number in chain.done}
    wanted = {bucket for bucket, _ in sum(map(Counter, by_shard.values()), Counter[str]()).most_common(_BUCKETS)}
    while by_shard and wanted and allowance:
        number = max(by_shard, key=lambda number: len(wanted & by_shard[number].keys()))
        if not (here := wanted & by_shard.pop(number).keys()):
            return
        rows = {key: row for row, (key, _) in enumerate(chain.samples(chain.done[number], ()))}
        for sample in itertools.islice(samples_at(survey, number, rows, None), allowance):
            allowance -= 1
            with contextlib.suppress(BadSample, Filtered):  # The input may have changed since.
                if (bucket := "x".join(map(str, sample.placement(view).shape))) in here:
                    here, wanted = here - {bucket}, wanted - {bucket}
                    yield number, rows[sample.key], sample
            if not here:
                break


def _some(clip: np.ndarray) -> list[str]:
    return [jpeg_of(clip[at]) for at in np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES)).round().astype(int)]
