"""Whether an extension's input has the very samples that the first output of its chain was made from.

Equal keys do not show that, since many datasets count theirs from 0.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardencode.errors import ShardFailed
from shardencode.media.kinds import KINDS
from shardencode.media.reads import ANYTHING, Read
from shardencode.output import Chain, Part
from shardencode.planning.checksums import LEFT_OUT, Checksums, among, differing, glimpse
from shardencode.planning.older.inputs import has_samples_of
from shardencode.sample import Record
from shardencode.shard import Shard
from shardencode.sources.base import Restart, Source

_ReadSource = Callable[[Source], Iterator[Record | Restart]]


def require_same_samples(base: Chain, source: Source, shard: Shard, read: _ReadSource) -> None:
    """Their captions and JSON may have been edited, if the rest shows that they are the same."""
    plan, now = base.outputs[0].plan, shard.fingerprint
    then = plan[bisect.bisect_left(plan, shard.number, key=lambda each: each.number)]
    if now.files in (each.files for each in (then.fingerprint, *then.moved_from)):
        return
    has_moved = now.place != then.fingerprint.place
    if not has_moved and _has_the_same_files(source, shard, then):
        return
    first = base.parts(base.done[shard.number])[0]
    stored, whole = first.receipt["input"], replace(source, reads=(ANYTHING, *source.reads))
    if "fields" in stored:
        is_a_copy = has_moved and now.outline == then.fingerprint.outline
        is_same = is_a_copy and stored.get("glimpse") == glimpse(source, shard, among(stored["fields"]))
        is_same = is_same or _has_the_same_fields(first, whole, shard, read)
    else:
        can_tell = "checksum" in stored or (has_moved and shard.size == stored["size"])
        decoding = source.decoding(source.run)
        is_same = can_tell and has_samples_of(first.output, first.shard, first.receipt, read(whole), decoding)
    if not is_same:
        raise ShardFailed(
            f"{source.url(shard)} is not what shard {shard.number} of {first.output.root} was made from, so samples "
            "could get the fields of others.\nCorrect --input or, if the change is meant, first run that output's job."
        )


def _has_the_same_files(source: Source, shard: Shard, then: Shard) -> bool:
    """Where each picture is a file, a listing tells."""
    before, now = (
        {
            (file.key, file.field): file.entry[:3]
            for file in source.files_of(each)
            if not _is_editable(source, file.field)
        }
        for each in (then, shard)
    )
    shared = before.keys() & now.keys()
    return bool(shared) and all(field and before[key, field] == now[key, field] for key, field in shared)


def _has_the_same_fields(first: Part, source: Source, shard: Shard, read: _ReadSource) -> bool:
    stored = first.receipt["input"]
    now = Checksums(source, shard, among(stored["fields"])).after(read(source))
    changed = differing(stored["fields"], now.fields)
    firm = {name for name in now.fields if name != LEFT_OUT and not _is_editable(source, name)}
    return now.keys == stored["keys"] and (not changed or (bool(firm) and not changed & firm))


def _is_editable(source: Source, field: str) -> bool:
    """It is of a kind that people correct, such as a caption, and not made of pixels."""
    reads = (*map(Read, KINDS), *source.reads)
    return any(read.covers(field) for read in reads if read.kind and not read.may_be_media)
