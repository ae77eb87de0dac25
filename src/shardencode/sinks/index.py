"""A shard's index: its keys, its arrays' shapes, and the place, checksum and origin of each value."""

import array
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import xxhash
import zstandard

from shardencode.media.arrays import dtype_named
from shardencode.media.buffers import Piece
from shardencode.shard import Shard
from shardencode.sinks.checked import damaged, entry_of
from shardencode.storage import Store, StoredFile

log = logging.getLogger(__name__)

_VERSION = 1
_CHECK_BITS = 0xFFFFFFFF

Form = tuple[np.dtype[Any], tuple[int, ...]]  # An array's dtype and shape.


class Spans(NamedTuple):
    """Where one field's values are in their file. Each is an array with an entry for each sample."""

    start: np.ndarray  # Of the bytes that belong to the value, such as a tar member with its header and padding.
    size: np.ndarray  # Of those bytes.
    check: np.ndarray  # Their checksum.
    skip: np.ndarray  # How many of them come before the value itself.
    length: np.ndarray  # Of the value itself.


class Frame(NamedTuple):
    """Bytes of a file that belong to no value, such as the header of an .npy file."""

    file: str  # Its name.
    start: int  # Of the bytes.
    size: int  # Of the bytes.
    check: int  # Their checksum.


def checksum(data: Piece) -> int:
    return xxhash.xxh3_64_intdigest(data) & _CHECK_BITS


class IndexWriter:
    """A sink's writer tells it of each sample, and of the bytes that it writes."""

    def __init__(self, shard: Shard, put: Callable[[int, Callable[[], bytes]], None]) -> None:
        """`put` is `put_index` of the shard's files."""
        self._number, self._put = shard.number, put
        self._keys: list[bytes] = []
        self._forms: dict[str, dict[Form, int]] = defaultdict(dict)
        self._form_numbers: dict[str, list[int]] = defaultdict(list)
        self._spans: dict[str, array.array[int]] = defaultdict(lambda: array.array("q"))
        self._frames: list[Frame] = []
        self.blocks: dict[str, list[int]] = {}  # By file, the checksums of equal blocks, where values have no place.

    def add_samples(self, keys: Sequence[str], columns: Mapping[str, Sequence[Any]]) -> None:
        self._keys += [key.encode(errors="surrogatepass") for key in keys]
        for name, values in columns.items():
            if own := [(value.dtype, value.shape) for value in values if isinstance(value, np.ndarray)]:
                forms = self._forms[name]
                self._form_numbers[name] += [forms.setdefault(form, len(forms)) for form in own]

    def add_value(self, field: str, start: int, value: Piece, before: bytes = b"", after: bytes = b"") -> int:
        """Returns where its bytes end."""
        hasher, size = xxhash.xxh3_64(before), len(before) + len(value) + len(after)
        hasher.update(value)
        hasher.update(after)
        self._spans[field].extend((start, size, hasher.intdigest() & _CHECK_BITS, len(before), len(value)))
        return start + size

    def add_frame(self, file: str, start: int, data: bytes) -> None:
        self._frames.append(Frame(file, start, len(data), checksum(data)))

    def close(self, origins: Sequence[bytes] = ()) -> None:
        if self._keys:
            self._put(self._number, partial(self._content, origins))

    def _content(self, origins: Sequence[bytes]) -> bytes:
        forms = {
            name: [(dtype.name if dtype.isnative else dtype.str, shape) for dtype, shape in each]
            for name, each in self._forms.items()
            if len(self._form_numbers[name]) == len(self._keys)  # A field of the input may hold nulls too.
        }
        about = json.dumps({"version": _VERSION, "forms": forms, "frames": self._frames}).encode()
        numbers: dict[str, Any] = {"key_sizes": list(map(len, self._keys))}
        numbers |= {f"form/{name}": self._form_numbers[name] for name in forms}
        numbers |= {f"blocks/{name}": each for name, each in self.blocks.items()}
        for name, flat in self._spans.items():
            spans = Spans(*np.array(flat).reshape(-1, len(Spans._fields)).T)
            # Steps compress far better than the offsets that they add up to.
            numbers |= {f"{part}/{name}": each for part, each in spans._asdict().items() if part != "start"}
            numbers[f"step/{name}"] = np.diff(spans.start, prepend=0)
        tensors = {name: np.array(each, np.min_scalar_type(np.max(each))) for name, each in numbers.items()}
        tensors |= {"about": np.frombuffer(about, np.uint8), "keys": np.frombuffer(b"".join(self._keys), np.uint8)}
        if lines := b"".join(origins):
            tensors["origins"] = np.frombuffer(lines, np.uint8)
        return zstandard.compress(safetensors.numpy.save(tensors))


class Index:
    """As much of a shard's index as some fields need."""

    def __init__(self, tensors: dict[str, np.ndarray], about: dict[str, Any], fields: Collection[str]) -> None:
        self._keys = tensors["keys"].tobytes()
        self._key_bounds = np.append(0, tensors["key_sizes"].cumsum(dtype=np.int64))
        self.forms: dict[str, list[Form]] = {
            name: [(dtype_named(dtype), tuple(shape)) for dtype, shape in forms]
            for name, forms in about["forms"].items()
            if name in fields
        }
        self.form_numbers = {name: tensors[f"form/{name}"] for name in self.forms}
        self.spans = {
            name: Spans(steps.cumsum(dtype=np.int64), *(tensors[f"{part}/{name}"] for part in Spans._fields[1:]))
            for name in fields
            if (steps := tensors.get(f"step/{name}")) is not None
        }
        self.origins = tensors["origins"].tobytes() if "origins" in tensors else b""
        self.frames = [Frame(*frame) for frame in about["frames"]]
        self.blocks = {name[7:]: each for name, each in tensors.items() if name.startswith("blocks/")}

    def keys(self, rows: np.ndarray) -> list[str]:
        bounds = zip(self._key_bounds[rows].tolist(), self._key_bounds[rows + 1].tolist(), strict=True)
        return [self._keys[start:end].decode(errors="surrogatepass") for start, end in bounds]

    def checked_column(self, store: Store, file: StoredFile, field: str) -> Iterator[bytes]:
        """The whole of a file that holds a head and this field's values. It is several times as fast as its SHA-256."""
        spans, name = self.spans[field], file["name"]
        heads = [(frame.size, frame.check) for frame in self.frames if frame.file == name]
        pieces = iter([*heads, *zip(spans.size.tolist(), spans.check.tolist(), strict=True)])
        hasher, missing = xxhash.xxh3_64(), 0
        for block in store.blocks(entry_of(store, name, file["size"])):
            rest = memoryview(block)
            while rest:
                if not missing:
                    hasher.reset()
                    missing, check = next(pieces)
                part, rest = rest[:missing], rest[missing:]
                hasher.update(part)
                missing -= len(part)
                if not missing and hasher.intdigest() & _CHECK_BITS != check:
                    raise damaged(store, name)
            yield block


def read_index(store: Store, file: StoredFile | None, fields: Collection[str]) -> Index | None:
    """None for a shard that must be read without one."""
    if not file:
        return None
    name = file["name"]
    if (data := store.read(name)) is None:
        log.warning("%s is missing, so its shard is read from the start, and checked at the end", store.url(name))
        return None
    return parse_index(store, file, data, fields)


def parse_index(
    store: Store, file: StoredFile, data: bytes, fields: Collection[str], *, with_origins: bool = False
) -> Index | None:
    if hashlib.sha256(data).hexdigest() != file["sha256"]:
        raise damaged(store, file["name"], "is damaged: its checksum is wrong" if data else "is missing")
    tensors = safetensors.numpy.load(zstandard.decompress(data))
    if not with_origins:
        tensors.pop("origins", None)
    about = json.loads(tensors["about"].tobytes())
    return Index(tensors, about, fields) if about["version"] == _VERSION else None
