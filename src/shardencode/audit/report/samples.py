"""The parts of the report that read samples: pictures from the input, and codes from the output."""

import base64
import contextlib
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from PIL import Image

from shardencode.audit.report import charts
from shardencode.audit.report.latents import LatentDecoder
from shardencode.audit.survey import Survey
from shardencode.errors import BadSample, Error, Filtered, UsageError
from shardencode.media.buckets import default_buckets
from shardencode.media.kinds import KINDS
from shardencode.media.pixels import Pixels
from shardencode.options import RunOptions
from shardencode.sample import Record, Sample
from shardencode.wording import printable, spread

_CODE_SHARDS, _CODE_SAMPLES = 4, 500
_SHARDS, _PICTURES, _DECODED = 4, 8, 4
_SIDE = 256

SamplePlace = tuple[int, str]  # A shard's number, and a key in it.


class Card(NamedTuple):
    """A sample to show."""

    key: str  # Cut to a length that fits.
    caption: str  # Likewise, or empty.
    jpeg: str  # In base64, or empty.
    decoded: str = ""  # Likewise, of its stored latents.


def codebooks(survey: Survey) -> list[Markup] | str:
    """A chart for each field of codes, or why there is none."""
    used = {}
    for field in survey.chain.definitions.values():
        name, _, out = field.value.partition(".")
        published = survey.chain.fields[field.name].manifest["encoders"].get(name, {})
        if "codebook_size" in published and out in published.get("shapes", ()):
            used[field.name] = name, np.zeros(published["codebook_size"], int)
    count = 0
    try:
        for finished in spread(survey.chain.finished(allow_unfinished=True), _CODE_SHARDS) if used else ():
            for _, row in itertools.islice(survey.chain.samples(finished, used), _CODE_SAMPLES):
                count += 1
                for field_name, (_, counts) in used.items():
                    np.add.at(counts, row[field_name].astype(int), 1)
    except Exception as error:  # A report is most wanted when something is damaged.
        return f"The codes could not be read: {error}"
    parts = []
    for name, counts in used.values() if count else ():
        shares = counts[counts > 0] / counts.sum()
        top = f"{name}: {len(shares):,} of {len(counts):,} codes in {count:,} samples"
        top += f", perplexity {np.exp(-(shares * np.log(shares)).sum()):,.0f}"
        sums = [part.sum() for part in np.array_split(np.sort(counts)[::-1], min(len(counts), 64))]
        parts.append(charts.columns(sums, top, "most used", "least used", height=44))
    return parts


def cards(survey: Survey, decoder: LatentDecoder | None) -> list[Card] | str:
    """Some samples as an image encoder saw them, or why there are none."""
    chain, found = survey.chain, []
    published = chain.merged("encoders")
    encoders = [published[decoder.encoder]] if decoder else published.values()
    pixels = next((Pixels.from_json(facts["pixels"]) for facts in encoders if "pixels" in facts), None)
    shards = spread([shard for shard, name in survey.done if name.written and shard.number in chain.done], _SHARDS)
    try:
        for shard in shards:
            rows = chain.samples(chain.done[shard.number], [decoder.field] if decoder else ())
            stored = dict(itertools.islice(rows, (_DECODED if decoder else _PICTURES) // len(shards)))
            for sample in samples_at(survey, shard.number, stored, pixels.short_side if pixels else None):
                card = _card(sample, pixels)
                found.append(
                    card._replace(decoded=jpeg_of(decoder(stored[sample.key][decoder.field]))) if decoder else card
                )
    except Error as error:
        return f"The samples could not be read: {error}"
    return [card for card in found if card.jpeg or card.caption]


def cards_at(survey: Survey, places: Iterable[SamplePlace]) -> dict[SamplePlace, Card]:
    """With whole pictures. A sample whose input is out of reach has just its key."""
    found = {place: Card(printable(place[1][:200]), "", "") for place in places}
    for number in {number for number, _ in found}:
        with contextlib.suppress(Error):
            for sample in samples_at(survey, number, {key for own, key in found if own == number}, _SIDE):
                found[number, sample.key] = _card(sample, None)
    return found


def samples_at(survey: Survey, number: int, keys: Collection[str], side: int | None) -> Iterator[Sample]:
    """A selection may have no input, so they come from the output that it selects from."""
    while survey.base and not survey.output.fields:
        survey = survey.base
    input, run = survey.input.whole(), RunOptions()
    for shard in (shard for shard in survey.plan if shard.number == number):
        records = (r for r in input.read(shard, run, Counter(), keys) if isinstance(r, Record) and r.key in keys)
        yield from (Sample(record, input.source.decoding(run, side)) for record in itertools.islice(records, len(keys)))


def _card(sample: Sample, pixels: Pixels | None) -> Card:
    """Of a clip it has the first frame."""
    jpeg, kind = "", sample.shared.decoding.kind
    if not pixels and KINDS[kind].has_frames:
        pixels = Pixels(_SIDE, _SIDE, "bucket", "pillow_bicubic", buckets=default_buckets(_SIDE, 8), kind=kind)
    with contextlib.suppress(BadSample, Filtered):
        seen = sample.pixels(pixels) if pixels else np.asarray(sample.image)
        jpeg = jpeg_of(seen[0] if seen.ndim == 4 else seen)
    return Card(printable(sample.key[:200]), caption_of(sample), jpeg)


def caption_of(sample: Sample) -> str:
    with contextlib.suppress(BadSample, UsageError):  # A job that reads no text may have met two captions.
        return printable(sample.text[:200])
    return ""


def jpeg_of(array: np.ndarray) -> str:
    image = Image.fromarray((array * 255).round().astype(np.uint8) if array.dtype.kind == "f" else array)
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return base64.b64encode(buffer.getvalue()).decode()
