"""Reading chosen rows and fields of a finished shard, with every byte checked."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardencode.errors import Error
from shardencode.sinks.base import Reader, Samples, Sink, Stored
from shardencode.sinks.checked import check_whole, damaged, entry_of
from shardencode.sinks.fields import Field
from shardencode.sinks.index import Index, checksum
from shardencode.storage import in_parallel

Decode = Callable[[memoryview, dict[str, Any]], Any]  # From a value's bytes and its form.

_RUN_BYTES, _RUN_ROWS = 8 << 20, 2048
_RUNS_AHEAD, _REQUESTS_A_RUN = 3, 8
_LOCAL_GAP, _REMOTE_GAP = 8 << 10, 64 << 10  # Reading through fewer unwanted bytes costs less than another request.


class KeyReader(Reader):
    """The keys alone, from the index."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def rows(self, rows: Sequence[int]) -> Samples:
        return ((key, {}) for key in self._index.keys(np.asarray(rows, np.int64)))


class Scanner(Reader):
    """For a shard without an index. It reads from the start, and damage shows at the end of a file at the latest."""

    def __init__(self, sink: Sink, stored: Stored, fields: list[Field], ahead: bool) -> None:
        self._sink, self._stored, self._fields, self._ahead = sink, stored, fields, ahead
        self._samples: Samples = iter(())
        self._next_row = stored.count

    def rows(self, rows: Sequence[int]) -> Samples:
        for row in rows:
            if row < self._next_row:
                self.finish()
                self._samples, self._next_row = self._scan(), 0
            sample = next(itertools.islice(self._samples, row - self._next_row, None))
            self._next_row = row + 1
            yield sample

    def finish(self) -> None:
        self._next_row = self._stored.count
        for _ in self._samples:
            pass

    def _scan(self) -> Samples:
        count, shard = 0, self._stored.shard
        with naming_the_damage(self._sink, self._stored):
            for key, row in self._sink.read(self._stored, self._fields, self._ahead):
                if len(row) < len(self._fields):
                    raise ValueError(f"{key} in shard {shard.name} lacks a field")
                count += 1
                yield key, row
            if count != self._stored.count:
                raise ValueError(f"shard {shard.name} has {count:,} of its {self._stored.count:,} samples")


@contextlib.contextmanager
def naming_the_damage(sink: Sink, stored: Stored) -> Iterator[None]:
    """A damaged byte may upset any parser before the file's checksum is known, and that says which file it is in."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = error
    else:
        return
    for file in stored.files.values():
        check_whole(sink.store, file)
    raise damaged(sink.store, "", f"cannot be read: {cause}") from cause


class SpanReader(Reader):
    """For an index that says where each value is. It asks for just those bytes, and checks them first."""

    def __init__(
        self, sink: Sink, stored: Stored, index: Index, files: dict[str, str], decoders: dict[str, Decode]
    ) -> None:
        """Both are by field. A field without a decoder is an array whose bytes are stored as they are."""
        self._store, self._stored, self._index = sink.store, stored, index
        self._files, self._decoders = files, decoders
        self._fields_in: dict[str, list[str]] = defaultdict(list)
        for field, name in files.items():
            self._fields_in[name].append(field)
        is_whole = len(files) == len(sink.schema.fields)
        self._frames = [frame for frame in index.frames if is_whole or frame.file in self._fields_in]
        names = {*self._fields_in, *(frame.file for frame in self._frames)}
        # No cached_property: in Python 3.11 all instances share its lock, so shards would open one at a time.
        self._entries = {name: entry_of(sink.store, name, stored.files[name]["size"]) for name in names}

    def rows(self, rows: Sequence[int]) -> Samples:
        chosen = np.asarray(rows, np.int64)
        if not len(chosen):
            return
        sizes = sum(self._index.spans[field].size[chosen].astype(np.int64) for field in self._files)
        run_of = np.cumsum(np.maximum(sizes, _RUN_BYTES // _RUN_ROWS)) // _RUN_BYTES
        runs = np.split(chosen, np.flatnonzero(np.diff(run_of)) + 1)
        threads = min(len(runs), _RUNS_AHEAD) if self._store.remote else 1
        for run, spans in zip(runs, in_parallel(self._fetch, runs, threads), strict=True):
            keys = self._index.keys(run)
            columns = [self._values(field, run, keys, spans[field]) for field in self._files]
            for key, *values in zip(keys, *columns, strict=True):
                yield key, dict(zip(self._files, values, strict=True))

    def _fetch(self, rows: np.ndarray) -> dict[str, list[memoryview]]:
        """By field, the bytes of each row's span."""
        spans, gap = self._index.spans, _REMOTE_GAP if self._store.remote else _LOCAL_GAP
        frames = self._frames if rows[0] == 0 else []  # One reader of the shard looks at these, and any one will do.
        requests = [(self._entries[name], start, start + size) for name, start, size, _ in frames]
        places: dict[str, Any] = {}  # By field: for each row, its request and its place in the answer.
        for name, fields in self._fields_in.items():
            starts = np.stack([spans[field].start[rows] for field in fields])
            ends = starts + np.stack([spans[field].size[rows].astype(np.int64) for field in fields])
            firsts, lasts = _merged(starts.ravel(), ends.ravel(), gap)
            at = np.searchsorted(firsts, starts, "right") - 1
            table = np.stack([at + len(requests), starts - firsts[at], ends - firsts[at]], -1)
            places |= zip(fields, table.tolist(), strict=True)
            requests += [(self._entries[name], a, b) for a, b in zip(firsts.tolist(), lasts.tolist(), strict=True)]
        threads = min(len(requests), _REQUESTS_A_RUN) if self._store.remote else 1
        answers = list(in_parallel(lambda request: memoryview(self._store.read_range(*request)), requests, threads))
        for (name, _, _, check), answer in zip(frames, answers, strict=False):
            if checksum(answer) != check:
                raise damaged(self._store, name)
        return {field: [answers[at][start:end] for at, start, end in each] for field, each in places.items()}

    def _values(self, field: str, rows: np.ndarray, keys: list[str], spans: list[memoryview]) -> Iterator[Any]:
        where, decode = self._index.spans[field], self._decoders.get(field)
        forms = self._index.forms.get(field)
        numbers = self._index.form_numbers[field][rows] if forms else rows
        columns = (each.tolist() for each in (where.check[rows], where.skip[rows], where.length[rows], numbers))
        for key, span, check, skip, length, number in zip(keys, spans, *columns, strict=True):
            if checksum(span) != check:
                raise damaged(self._store, self._files[field], f"is damaged: {field} of {key} has a wrong checksum")
            if decode:
                yield decode(span[skip : skip + length], self._stored.form(field, key))
            else:
                assert forms
                dtype, shape = forms[number]
                yield np.ndarray(shape, dtype, span, skip).copy()  # So that it does not keep the whole answer alive.


def _merged(starts: np.ndarray, ends: np.ndarray, gap: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the ranges that cover these spans, which do not overlap."""
    starts, ends = np.sort(starts), np.sort(ends)
    breaks = np.flatnonzero(starts[1:] - ends[:-1] > gap)
    return starts[np.append(0, breaks + 1)], ends[np.append(breaks, len(ends) - 1)]
