"""The parts of the report that read samples: pictures from the input, and codes from the output."""

import base64
import contextlib
import io
import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from PIL import Image

from shardencode.audit.report import charts
from shardencode.errors import BadSample, Error
from shardencode.media.pixels import Pixels
from shardencode.options import RunOptions
from shardencode.planning.survey import Survey, spread
from shardencode.sample import Record, Sample
from shardencode.wording import printable

_CODE_SHARDS, _CODE_SAMPLES = 4, 500
_PICTURES = 8


class Card(NamedTuple):
    """A sample to show."""

    key: str  # Cut to a length that fits.
    caption: str  # Likewise, or empty.
    jpeg: str  # In base64, or empty.


def codebooks(survey: Survey) -> list[Markup] | str:
    """A chart for each field of codes, or why there is none."""
    output, used = survey.output, {}
    for field in output.fields:
        name, _, out = field.value.partition(".")
        published = output.manifest["encoders"].get(name, {})
        if "codebook_size" in published and out in published.get("shapes", ()):
            used[field.name] = name, np.zeros(published["codebook_size"], int)
    count = 0
    try:
        for shard, receipt in spread(survey.done, _CODE_SHARDS) if used else ():
            for _, row in itertools.islice(output.samples(shard, output.receipt(receipt)), _CODE_SAMPLES):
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


def cards(survey: Survey) -> list[Card] | str:
    """Some samples as the first image encoder saw them, or why there are none."""
    run, encoders = RunOptions(), survey.output.manifest["encoders"].values()
    pixels = next((Pixels.from_json(facts["pixels"]) for facts in encoders if "pixels" in facts), None)
    decoding, found = survey.source.decoding(run, pixels.short_side if pixels else None), []
    try:
        for shard, name in spread(survey.done, _PICTURES // 2):
            skipped = {key for key, _ in survey.output.receipt(name)["skipped"]}
            records = (r for r in survey.source.read(shard, run, Counter()) if isinstance(r, Record))
            for record in itertools.islice(
                (r for r in records if r.key not in skipped), _PICTURES // min(len(survey.done), 4)
            ):
                found.append(_card(Sample(record, decoding), pixels))
    except Error as error:
        return f"The input could not be read: {error}"
    return [card for card in found if card.jpeg or card.caption]


def _card(sample: Sample, pixels: Pixels | None) -> Card:
    jpeg = caption = ""
    with contextlib.suppress(BadSample):
        caption = printable(sample.text[:200])
    with contextlib.suppress(BadSample):
        array: Any = sample.pixels(pixels) if pixels else np.asarray(sample.image)
        image = Image.fromarray((array * 255).round().astype(np.uint8) if array.dtype.kind == "f" else array)
        image.thumbnail((256, 256))
        image.save(buffer := io.BytesIO(), "JPEG", quality=88)
        jpeg = base64.b64encode(buffer.getvalue()).decode()
    return Card(printable(sample.key[:200]), caption, jpeg)
