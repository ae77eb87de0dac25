"""All that a Loader gives in an epoch: the shards of its outputs, each as often as it is repeated."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardencode.errors import UsageError
from shardencode.media.kinds import KINDS
from shardencode.options import show
from shardencode.output import Chain, Finished, Part
from shardencode.shard import digest
from shardencode.sinks.base import Forms, common_shape, row_bytes
from shardencode.sinks.fields import is_output
from shardencode.sinks.packing import read_bytes, unpacked_shape
from shardencode.storage import in_parallel
from shardencode.training.contents import Contents
from shardencode.training.mixing import CHUNK_BYTES, MOST_CHUNK_ROWS, Buckets, Grain

REQUESTS = 16  # Shards that are read at once from remote storage.
MOST_REPEATS = 10_000

_INPUT_KEYS = ("caption", *KINDS)  # Of an encoder. They say where its input is, which may differ between outputs.
_SHARDS_WEIGHED = 16


class EpochPiece(NamedTuple):
    """One of the times that a shard comes in an epoch."""

    output: int  # Its place among the Loader's.
    finished: Finished  # The shard.
    rows: np.ndarray | None  # Those that come this time, rising, if not all.


class Pool:
    """`repeats` has a number for each output, by which the values of `repeats_field` are multiplied."""

    def __init__(
        self, outputs: list[Contents], repeats: list[int], repeats_field: str | None, fields: list[str]
    ) -> None:
        self.outputs, self.root = outputs, " and ".join(contents.root for contents in outputs)
        self.forms = _common_forms(outputs, fields)
        self.padded = outputs[0].padded(self.forms)
        varying = {name for name, form in self.forms.items() if -1 in form.get("shape", ())} - {*self.padded}
        self._bucketed = sorted({*varying, *filter(outputs[0].is_free, self.forms)})
        self.pieces: list[EpochPiece] = []
        bucket_numbers: dict[Any, int] = {}
        identity: list[Any] = []
        by_piece, chains = [], [contents.open() for contents in outputs]
        for at, (contents, chain, times) in enumerate(zip(outputs, chains, repeats, strict=True)):
            identity += [[output.manifest["created"] for output in chain.outputs], sorted(varying)]
            identity += [[[each.shard.number, each.count] for each in contents.done], *([times] if times != 1 else [])]
            look = partial(_look_at, chain, self._bucketed, repeats_field)
            looks = in_parallel(look, contents.done, REQUESTS if self._bucketed or repeats_field else 1)
            for finished, (shapes, kinds, own) in zip(contents.done, looks, strict=True):
                identity += [] if own is None else [hashlib.sha256(own.tobytes()).hexdigest()]
                for rows, count in _layers(own):
                    self.pieces += [EpochPiece(at, finished, rows)] * (count * times)
                    if self._bucketed:
                        by_piece += [_numbered(shapes, kinds, rows, bucket_numbers)] * (count * times)
        if not self.pieces:
            raise UsageError(f"every sample of {self.root} has 0 repeats in {repeats_field}. Name another field.")
        self.counts = np.array([each.finished.count if each.rows is None else len(each.rows) for each in self.pieces])
        self.total = int(self.counts.sum())
        sizes = sum(np.bincount(own, minlength=len(bucket_numbers)) for own in by_piece) if by_piece else [self.total]
        self.buckets = Buckets(np.asarray(sizes).tolist(), by_piece)
        for name, seen in zip(self._bucketed, zip(*bucket_numbers, strict=True), strict=True):
            if name not in varying:
                self.forms[name] = self.forms[name] | {"shape": common_shape(seen)}
        self.bucket_bytes = np.array([self._bytes_of(shapes) for shapes in bucket_numbers] or [0])
        self.identity = int(digest(identity, 6), 16)  # In 6 bytes, which JSON and a float hold exactly.
        grains = [self._grain(contents, chain) for contents, chain in zip(outputs, chains, strict=True)]
        self.grain = Grain(min(grain.chunk_rows for grain in grains), any(grain.in_order for grain in grains))

    def other_bytes(self, chain: Chain, parts: list[Part]) -> float:
        """The memory that the shard's mean sample takes, beside `bucket_bytes`."""
        size = 0.0
        for part in parts:
            names = [name for name in self.forms if chain.fields[name] is part.output and name not in self._bucketed]
            for name in names:
                if self.forms[name].get("shape") and name not in self.padded:
                    size += row_bytes(self.forms[name])
                else:
                    stored = part.receipt.get("field_bytes", {}).get(name, 0) / part.receipt["written"]
                    size += read_bytes(self.forms[name], stored)
        return size

    def _bytes_of(self, shapes: Sequence[Sequence[int]]) -> int:
        return sum(row_bytes(self.forms[n] | {"shape": shape}) for n, shape in zip(self._bucketed, shapes, strict=True))

    def _grain(self, contents: Contents, chain: Chain) -> Grain:
        """By a few shards. Where others have larger samples, the fetcher reads less at a time."""
        some = contents.done[:: math.ceil(len(contents.done) / _SHARDS_WEIGHED)]
        size = max(self.other_bytes(chain, parts) for parts in in_parallel(chain.parts, some, REQUESTS))
        size += float(np.average(self.bucket_bytes, weights=self.buckets.sizes))
        indexes = {finished.shard.number for finished in contents.done}
        read = [output for output in chain.outputs if output in map(chain.fields.get, self.forms)]
        can_seek = all(output.sink.seeks_rows and indexes <= output.ledger.indexed() for output in read)
        return Grain(int(np.clip(CHUNK_BYTES // max(size, 1), 1, MOST_CHUNK_ROWS)), not can_seek)


def _common_forms(outputs: list[Contents], fields: list[str]) -> Forms:
    """An axis is -1 if the outputs differ in it. They must agree on all else that a field's values depend on."""
    first, *others = outputs
    forms = first.chosen(fields)
    for other in others:
        for name, theirs in other.chosen(fields).items():
            one, two = _making_of(first, name), _making_of(other, name)
            for key in (key for key in one | two if one.get(key) != two.get(key)):
                raise UsageError(
                    f"{first.root} has {key} = {show(one.get(key))}, and {other.root} has {show(two.get(key))}.\n"
                    f"To mix them, encode both with the same setting, or leave {name} out of `fields`."
                )
            if "shape" in theirs:
                forms[name] = forms[name] | {"shape": common_shape([forms[name]["shape"], theirs["shape"]])}
    return forms


def _making_of(contents: Contents, name: str) -> dict[str, Any]:
    """What must be equal for two outputs' fields of that name to mean the same."""
    field, form, making = contents.fields[name], contents.forms[name], dict[str, Any]()
    for reference in filter(is_output, field.references):
        encoder = reference.partition(".")[0]
        settings = contents.settings(name, encoder)
        making |= {f"encoders.{encoder}.{key}": value for key, value in settings.items() if key not in _INPUT_KEYS}
        if "pixels" in contents.encoders.get(encoder, {}):  # Clips of two rates have the same shape.
            making["input.fps"] = contents.recipes[name].get("input.fps")
    return making | {
        f'output.fields."{name}"': field.value if is_output(field.value) else "a field of the input",
        f"the dtype of {name}": form.get("dtype"),
        f"the number of axes of {name}": len(form.get("shape", ())),
    }


def _look_at(
    chain: Chain, bucketed: list[str], repeats_field: str | None, finished: Finished
) -> tuple[list[Any], np.ndarray, np.ndarray | None]:
    """The shard's combinations of shapes, which of them each sample has, and each sample's repeats."""
    shapes, kinds = _shapes_in(chain, bucketed, finished) if bucketed else ([], np.zeros(0))
    if not repeats_field:
        return shapes, kinds, None
    samples = chain.samples(finished, [repeats_field])
    return shapes, kinds, np.array([_repeats(chain.root, key, repeats_field, row) for key, row in samples], "<u2")


def _repeats(root: str, key: str, field: str, row: dict[str, Any]) -> int:
    try:
        number = float(np.asarray(row[field]).item())
    except (TypeError, ValueError):
        number = math.nan
    if not (0 <= number <= MOST_REPEATS and number.is_integer()):
        raise UsageError(
            f"{key} of {root} has {field} = {row[field]!r:.40}, and repeats are whole numbers from 0 to "
            f"{MOST_REPEATS:,}. Name another field, or correct it in an extension."
        )
    return int(number)


def _layers(repeats: np.ndarray | None) -> Iterator[tuple[np.ndarray | None, int]]:
    """Sets of rows, each with the times that it comes. They add up to each row's repeats."""
    if repeats is None:
        yield None, 1
        return
    levels = np.unique(repeats[repeats > 0]).tolist()
    for below, level in zip([0, *levels], levels, strict=False):
        rows = np.flatnonzero(repeats >= level).astype(np.uint32)
        yield rows if len(rows) < len(repeats) else None, level - below


def _numbered(shapes: list[Any], kinds: np.ndarray, rows: np.ndarray | None, numbers: dict[Any, int]) -> np.ndarray:
    """The bucket of each of those rows. Buckets are numbered as they are met."""
    present, kinds = np.unique(kinds if rows is None else kinds[rows], return_inverse=True)
    own = [numbers.setdefault(shapes[kind], len(numbers)) for kind in present]
    return np.array(own, np.min_scalar_type(len(numbers)))[kinds]


def _shapes_in(chain: Chain, fields: list[str], finished: Finished) -> tuple[list[Any], np.ndarray]:
    """Two samples share a bucket if each of these fields has the same shape in both."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    kinds = []
    for output, shard, receipt, rows in chain.parts(finished):
        names = [name for name in fields if chain.fields[name] is output]
        if names and (index := output.index(shard, receipt, names)):
            shapes |= {
                name: [unpacked_shape(receipt["fields"][name], s) for _, s in index.forms[name]] for name in names
            }
            kinds += [index.form_numbers[name][rows] for name in names]
        elif names:
            read = [[row[name].shape for name in names] for _, row in output.samples(shard, receipt, names, rows)]
            shapes |= zip(names, map(list, zip(*read, strict=True)), strict=True)
            kinds += [np.arange(len(read))] * len(names)
    distinct, which = np.unique(np.stack(kinds, 1), axis=0, return_inverse=True)
    by_field = (dict(zip(shapes, each, strict=True)) for each in distinct)
    return [tuple(shapes[name][own[name]] for name in fields) for own in by_field], which.ravel()
