"""One value as the bytes of one file, in the format that the file's extension names.

A `.pth` file is filled into a template, because torch.save pickles with the GIL in hand, and that would limit a rank.
"""

import functools
import io
import json
import re
import struct
import threading
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from zlib_ng import zlib_ng

from shardencode.errors import UsageError
from shardencode.media.arrays import as_array, as_tensor, bytes_of, dtype_named
from shardencode.media.buffers import Piece
from shardencode.sinks.fields import Field

WITHOUT_BFLOAT16 = ("npy", "npz", "json", "txt", "cls")
PLAIN_ARRAY_FORMATS = ("pth", "pt", "npy")  # For these, the data that `pieces_of` gives is the array's own bytes.
_ARRAY_FORMATS = ("pth", "pt", *WITHOUT_BFLOAT16)
_BINARY_FORMATS = ("pth", "pt", "npy", "npz")
# NumPy reads a header with `ast`, which in Python 3.11 now and then fails when two threads use it.
_ONE_PARSER = threading.Lock()
_ESCAPED = re.compile(r"%(2E|25|2F|[01][0-9A-F])")
_CONTROL = re.compile(r"[\x00-\x1f]")

_Pieces = tuple[bytes, Piece, bytes]


def file_name(field: Field) -> str:
    """The field's name, with an extension if it is an array and names no format."""
    name = field.name.replace("/", ".")
    if field.format:
        return name if format_of(name) == field.format else f"{name}.{field.format}"
    return f"{name}.npy" if field.is_array and format_of(name) not in _ARRAY_FORMATS else name


def format_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def escape(key: str, *, dots: bool) -> str:
    """A key as a relative path that stays in its folder. `dots`: and with no dot in its last part."""
    if key.isalnum():
        return key
    parts = _CONTROL.sub(lambda found: f"%{ord(found[0]):02X}", _ESCAPED.sub(r"%25\1", key)).split("/")
    parts = ["%2F".join(parts)] if "" in parts else parts
    parts = [part.replace(".", "%2E") if part in (".", "..") else part for part in parts]
    return "/".join([*parts[:-1], parts[-1].replace(".", "%2E") if dots else parts[-1]])


def unescape(name: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), name)


def _plain(item: Any) -> Any:
    if isinstance(item, bytes):
        return {"$bytes": item.hex()}
    return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)


json_text = json.JSONEncoder(default=_plain, check_circular=False).encode


def json_value(text: str | bytes) -> Any:
    return json.loads(text, object_hook=lambda t: bytes.fromhex(t["$bytes"]) if t.keys() == {"$bytes"} else t)


def serialise(value: Any, form: str, array_name: str = "feat") -> bytes:
    return b"".join(next(pieces_of([value], form, array_name)))


def pieces_of(values: Iterable[Any], form: str, array_name: str = "feat") -> Iterator[_Pieces]:
    """Each file's start, data and end. An array's data stays a view, because a copy here would hold the GIL."""
    if form not in _BINARY_FORMATS:
        return ((b"", _whole(value, form, array_name), b"") for value in values)
    of_array = _pth if form in ("pth", "pt") else _npy if form == "npy" else functools.partial(_npz, array_name)
    return (of_array(value) if isinstance(value, np.ndarray) else _given(value, form) for value in values)


def _whole(value: Any, form: str, array_name: str) -> bytes:
    if isinstance(value, bytes):
        return value
    if form == "safetensors" and isinstance(value, np.ndarray):
        return safetensors.numpy.save({array_name: np.require(value, requirements="C")})
    return (value if isinstance(value, str) and form != "json" else json_text(value)).encode("utf-8", "replace")


def _given(value: Any, form: str) -> _Pieces:
    if isinstance(value, bytes):
        return b"", value, b""
    raise UsageError(
        f"a .{form} file holds an array, and its field in output.fields has the value {str(value)[:40]!r}.\n"
        "Give that field a dtype, or another extension."
    )


def _pth(array: np.ndarray) -> _Pieces:
    if not array.size:
        return b"", _torch_save(array), b""
    data, (before, around) = bytes_of(array), _pth_template(array.dtype, array.shape)
    return before, data, zlib_ng.crc32(data).to_bytes(4, "little").join(around)


def _npy(array: np.ndarray) -> _Pieces:
    return npy_header(array.dtype.str, array.shape), bytes_of(array), b""


def _npz(array_name: str, array: np.ndarray) -> _Pieces:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # Not np.savez_compressed, which stamps the time.
        archive.writestr(zipfile.ZipInfo(f"{array_name}.npy"), b"".join(_npy(array)), zipfile.ZIP_DEFLATED)
    return b"", buffer.getvalue(), b""


def deserialise(data: bytes, form: str, stored_as: dict[str, Any]) -> Any:
    kind = stored_as["kind"]
    if kind == "array" and form in ("pth", "pt"):
        import torch

        return as_array(torch.load(io.BytesIO(data), weights_only=True))
    if kind == "array" and form == "safetensors":
        ((_, tensor),) = safetensors.deserialize(data)
        return np.frombuffer(tensor["data"], dtype_named(stored_as["dtype"])).reshape(tensor["shape"])
    if kind == "array" and form in ("npy", "npz"):
        with _ONE_PARSER:
            loaded = np.load(io.BytesIO(data), allow_pickle=False)
            return loaded if form == "npy" else loaded[loaded.files[0]]
    if kind == "array":
        return np.array(json.loads(data), stored_as["dtype"])
    if kind == "bytes":
        return data
    return json_value(data) if kind == "json" or form == "json" else data.decode()


@functools.lru_cache(maxsize=1024)
def npy_header(dtype: str, shape: tuple[int, ...], size: int | None = None) -> bytes:
    """With `size`, exactly that long, so that it can be written again with another row count."""
    text = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape!r}, }}"
    size = size or (len(text) + 11 + 63) // 64 * 64
    return b"\x93NUMPY\1\0" + struct.pack("<H", size - 10) + text.ljust(size - 11).encode() + b"\n"


@functools.lru_cache(maxsize=1024)
def _pth_template(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, list[bytes]]:
    """What torch.save writes for such a tensor, less its data and the two copies of the data's checksum."""
    saved = _torch_save(np.zeros(shape, dtype))
    member = next(info for info in zipfile.ZipFile(io.BytesIO(saved)).infolist() if "/data/" in info.filename)
    start = member.header_offset + 30 + sum(struct.unpack_from("<HH", saved, member.header_offset + 26))
    end = start + member.file_size
    first = saved.index(b"PK\7\x08", end) + 4
    second = saved.rindex(member.filename.encode()) - 46 + 16
    return saved[:start], [saved[end:first], saved[first + 4 : second], saved[second + 4 :]]


def _torch_save(array: np.ndarray) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(as_tensor(array), buffer)
    return buffer.getvalue()
