"""Writing small datasets in the layouts that people keep, and reading what a job made of them."""

import base64
import csv
import io
import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import shardencode
from support.cases import picture, saved, tar
from support.commands import cli, sets
from support.data import probe

RED, GREEN, BLUE = (200, 40, 40), (40, 200, 40), (40, 40, 200)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000000\n".encode()
PROPHOTO = [(0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)], 1.8


def flat(colour, kind="PNG", mode="RGB", **options):
    return saved(Image.new(mode, (32, 32), colour), kind, **options)


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


def write(files, folder="in"):
    for name, data in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_bytes(data))


def tar_of(files):
    return tar([(name, _bytes(data)) for name, data in (files.items() if isinstance(files, dict) else files)])


def zip_of(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def csv_of(rows, separator=","):
    writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def jsonl_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet_of(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


TABLES = {"csv": csv_of, "jsonl": jsonl_of, "parquet": parquet_of}
TYPES = {"csv": "csv", "jsonl": "manifest", "parquet": "parquet"}


def as_base64(data):
    return base64.b64encode(data).decode()


def twelve_bit_tiff():
    """32 by 32 pixels of 2,048."""
    pixels = b"\x80\x08\x00" * 512
    tags = {256: 32, 257: 32, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 32, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)


def icc_profile(primaries, gamma):
    """The smallest display profile of ICC version 2: primaries in D50 XYZ, or none for grey, and one gamma."""

    def xyz(values):
        return struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz((0.9642, 1.0, 0.8249)), b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white} | ({} if primaries else {b"kTRC": curve})
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=False):
        tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + xyz(primary), letter + b"TRC": curve}
    start, index, body = 132 + 12 * len(tags), b"", b""
    for name, data in tags.items():
        index += name + struct.pack(">II", start + len(body), len(data))
        body += data
    kind = b"mntrRGB XYZ " if primaries else b"mntrGRAYXYZ "
    head = struct.pack(">I4xI12s12x4s28x12s48x", start + len(body), 0x02100000, kind, b"acsp", white)
    return head + struct.pack(">I", len(tags)) + index + body


def photo(seed=0):
    return saved(picture(seed, (48, 48)))


def job(kind, path="in", out="out", **settings):
    """Arguments for a job that stores each sample's mean colour and caption."""
    stored = {"output__fields__colour": "probe.colour", "output__fields__txt": "input.text"}
    return probe(path, out, input__type=kind, run__workers=0, **stored | settings)


def run(kind, path="in", out="out", *more, code=0, **settings):
    """All that the run printed."""
    result = cli("run", *job(kind, path, out, **settings), *more, code=code)
    return result.out + result.err


def written(out="out", field="txt", **options):
    """By key, the colour, and the field. A colour within 4 of red, green or blue is that one."""

    def named(colour):
        return next((c for c in (RED, GREEN, BLUE) if abs(colour - c).max() <= 4), tuple(colour.round().tolist()))

    samples = shardencode.Dataset(out, **options)
    return {sample["__key__"]: (named(np.asarray(sample["colour"])), sample[field]) for sample in samples}


def skipped(out="out"):
    return dict(line.split("\t")[1:] for line in cli("status", out, "--skipped").out.splitlines())


def texts(kind, path="in", out="out", *more, code=0, **settings):
    """Run a job that needs no image, and give all that it printed."""
    Path("texts.toml").write_text(f'input.type = "{kind}"\nrun.workers = 0\noutput.fields.txt = "input.text"')
    result = cli("run", "texts.toml", "--input", path, "--output", out, *sets(**settings), *more, code=code)
    return result.out + result.err
