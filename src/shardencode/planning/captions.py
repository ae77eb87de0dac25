"""Naming the caption of an output that began without `input.text`, as one must when a late sample has two."""

import shlex

from shardencode.errors import UsageError
from shardencode.job import Job
from shardencode.ledger.records import Manifest, Receipt
from shardencode.ledger.state import Ledger, Receipts
from shardencode.media.containers import without_compression
from shardencode.media.fields import as_names
from shardencode.media.kinds.text import TextDecoder
from shardencode.media.reads import Read
from shardencode.options import show
from shardencode.storage import in_parallel
from shardencode.wording import some


def with_caption_of(job: Job, stored: Manifest, ledger: Ledger, receipts: Receipts) -> Manifest:
    """The manifest with the job's `input.text`, if the finished shards hold what that gives.

    None of their samples had captions that differ. So they do if it names each field that they could take one from.
    """
    named, usual = [name.lower() for name in as_names(job.source.text)], set(TextDecoder.usual_names)
    if stored["recipe"].get("input.text") or not named or not usual.issuperset(named):
        return stored
    paths = [name.path for names in receipts.by_number.values() for name in names if name.written]
    taken = set[str]()
    for receipt in in_parallel(lambda path: ledger.read_if_sound(path, Receipt), paths):
        if not receipt or "fields" not in receipt["input"]:
            return stored
        fields = (*receipt["input"]["fields"], *receipt["input"].get("joined", ()))
        taken |= {without_compression(name).lower() for name in fields if Read("text").covers(name)}
    if not taken <= usual:
        return stored
    if unnamed := sorted(taken.difference(named)):
        raise UsageError(
            f"finished shards of {ledger.store.root} may have captions from {some(unnamed)}, which input.text lacks.\n"
            f"Use another --output, or --set {shlex.quote(f'input.text={show([*named, *unnamed])}')}"
        )
    return stored | {"recipe": stored["recipe"] | {"input.text": job.source.text}}
