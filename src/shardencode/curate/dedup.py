"""The command `dedup`: from an output to a table of its duplicates, and some of them for the report."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from shardencode.curate.progress import tracked
from shardencode.curate.search import DIGITS, EXACT_UP_TO, Search
from shardencode.curate.table import DuplicatesTable, TableRows
from shardencode.curate.vectors import unit_vectors, usual_threshold, vector_field
from shardencode.errors import Error, UsageError, first_line
from shardencode.ledger.duplicates import Duplicates
from shardencode.ledger.state import DUPLICATES
from shardencode.output import Chain, Finished
from shardencode.pipeline.runtime.device import find_device
from shardencode.storage import in_parallel
from shardencode.wording import count_text

log = logging.getLogger(__name__)

_BINS = 100
_GROUPS_SHOWN, _MEMBERS_SHOWN = 6, 5

_Examples = dict[str, list[list[int]]]  # As `Duplicates.examples`, but of rows.


def dedup(chain: Chain, path: str, field: str | None, threshold: float | None, device: str) -> Duplicates:
    if threshold is not None and not 0.001 <= threshold <= 1:
        raise UsageError(f"--threshold is a cosine between 0 and 1, such as 0.95, and not {threshold:g}.")
    chain.require_finished("Run the job first.")
    table = DuplicatesTable(path, chain.newest.sink)
    chain.require_samples()
    # The first of a group is kept, so a picture that is in a test set too leaves the training set.
    shards = sorted(chain.finished(), key=lambda finished: finished.shard.split == "train")
    field, where = vector_field(chain, shards[0], field), find_device(device)
    vectors = unit_vectors(chain, shards, field)
    threshold = threshold or usual_threshold(vectors)
    how = "each with each" if len(vectors) <= EXACT_UP_TO else "within clusters"
    log.info("comparing %s of %s on %s, %s", count_text(len(vectors), "vector"), field, where, how)
    search = Search(vectors, threshold, where).run()

    groups, named = _examples(search), dict[int, tuple[int, str]]()
    shown = {row for each in groups.values() for group in each for row in group}
    table.write(_rows(chain, shards, search, shown, named))
    found = Duplicates(
        table=table.url,
        field=field,
        threshold=threshold,
        samples=len(vectors),
        duplicates=int(search.is_duplicate.sum()),
        groups=len(np.unique(search.nearest[search.is_duplicate])),
        histogram=np.histogram(search.similarity[1:].clip(0, 1), _BINS, (0, 1))[0].tolist(),
        examples={
            kind: [[(*named[row], round(float(search.similarity[row]), DIGITS)) for row in group] for group in each]
            for kind, each in groups.items()
        },
    )
    try:
        chain.newest.ledger.write(DUPLICATES, found)
    except Error as error:
        log.warning("the table is written, and the report will not show its groups: %s", first_line(error))
    return found


def _rows(
    chain: Chain, shards: list[Finished], search: Search, shown: set[int], named: dict[int, tuple[int, str]]
) -> Iterator[TableRows]:
    """This puts the shard's number and the key of each `shown` row into `named`."""
    is_duplicate, leaders = search.is_duplicate, dict[int, str]()
    is_leader = np.zeros_like(is_duplicate)
    is_leader[search.nearest[is_duplicate]] = True
    keys_by_shard = in_parallel(lambda finished: [key for key, _ in chain.samples(finished, ())], shards, 4)
    starts = itertools.accumulate((finished.count for finished in shards), initial=0)
    for finished, keys, start in zip(tracked(shards, "writing"), keys_by_shard, starts, strict=False):
        own, shard = slice(start, start + len(keys)), finished.shard
        prefix = "" if chain.newest.manifest["unique_keys"] else f"{shard.name}/"
        leaders |= {start + at: prefix + keys[at] for at in np.flatnonzero(is_leader[own]).tolist()}
        named |= {row: (shard.number, keys[row - start]) for row in shown if own.start <= row < own.stop}
        others = (leaders.get(row, "") for row in np.where(is_duplicate[own], search.nearest[own], -1).tolist())
        similarities = search.similarity[own].astype(float).round(DIGITS).tolist()
        yield list(zip(keys, itertools.repeat(shard.name), others, similarities))


def _examples(search: Search) -> _Examples:
    """Each group starts with the sample that the others were compared with."""
    similarity, nearest, is_duplicate = search.similarity, search.nearest, search.is_duplicate
    duplicates, kept = np.flatnonzero(is_duplicate), np.flatnonzero(~is_duplicate & (nearest >= 0))
    duplicates = duplicates[np.argsort(similarity[duplicates], kind="stable")]
    leaders, sizes = np.unique(nearest[duplicates], return_counts=True)
    largest = leaders[np.argsort(-sizes, kind="stable")[:_GROUPS_SHOWN]].tolist()
    misses = kept[np.argsort(-similarity[kept], kind="stable")[:_GROUPS_SHOWN]]
    return {
        "largest": [[row, *duplicates[nearest[duplicates] == row][: _MEMBERS_SHOWN - 1].tolist()] for row in largest],
        "over": [[int(nearest[row]), row] for row in duplicates[:_GROUPS_SHOWN].tolist()],
        "under": [[int(nearest[row]), row] for row in misses.tolist()],
    }
