"""The text encoders' outputs for an empty caption. Trainers need them for guidance, and to drop captions."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

import safetensors.numpy

from shardencode.ledger.state import EMPTY_PROMPT
from shardencode.media.fields import Decoding
from shardencode.media.kinds import MediaKeys
from shardencode.pipeline.stages.encoding import Encoding
from shardencode.pipeline.stages.filling import OpenBatches
from shardencode.pipeline.stages.preparing import Column, Ready
from shardencode.pipeline.stages.rows import NotFinite, Rows
from shardencode.planning.setup import Setup
from shardencode.sample import Record, Sample
from shardencode.sinks.fields import Field, is_output

log = logging.getLogger(__name__)

_KEY = "the empty prompt"


def store_empty_prompt(setup: Setup, encode: Encoding) -> None:
    """Every rank looks before its first shard, and the first to write wins."""
    job, store = setup.job, setup.ledger.store
    names = [name for name, facts in setup.encoders.items() if facts.has_empty_prompt]
    if not names or store.stat(EMPTY_PROMPT):
        return
    sample = Sample(Record(_KEY, {}), Decoding(MediaKeys(missing_text="empty"), job.run))
    inputs: dict[Column, Any] = {}
    for name in names:
        given = encode.encoders[name].prepare_empty_prompt(sample)
        inputs |= {(name, part): value for part, value in (given if isinstance(given, dict) else {None: given}).items()}
    (batch,) = OpenBatches(1, encode.device).add(Ready(_KEY, 0.0, inputs, {}, None, 0))
    (encoded,) = encode(batch, names)
    encoded.wait()
    fields = tuple(field for field in job.fields if is_output(field.value) and field.value.partition(".")[0] in names)
    added = {each for field in job.fields for each in field.add.values() if each.partition(".")[0] in names}
    fields += tuple(Field(name=f"+{reference}", value=reference) for reference in sorted(added) if is_output(reference))
    try:
        columns = Rows(replace(job, fields=fields), setup.manifest)(encoded)
    except NotFinite as failure:  # As from a model that gets no token at all. Captions that are not empty may be fine.
        log.warning("the empty prompt is not stored, because encoders.%s is not finite for it", failure.encoder)
        return
    tensors = {name: value.copy() for name, (value,) in columns.items()}
    plain = safetensors.numpy.save(tensors)
    after_header = plain[8 + int.from_bytes(plain[:8], "little") :]
    store.write_new(EMPTY_PROMPT, safetensors.numpy.save(tensors, {"sha256": hashlib.sha256(after_header).hexdigest()}))
