import gzip
import io
import tarfile

import numpy as np
import pytest
import zstandard

from shardencode.media.tarstream import DamagedTar, TarStream


def read_members(data):
    try:
        return [(m.name, m.data) for m in TarStream(io.BufferedReader(io.BytesIO(data)), len(data))]
    except DamagedTar:
        return None


def small_tar(form):
    entries = [("a.txt", b"one"), ("n" * 120 + ".txt", b"two" * 200), ("b.txt", b""), ("c.txt", b"four")]
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
        for name, data in entries:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return entries, buffer.getvalue()


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_cut_at_any_offset_gives_all_or_fails(form):
    entries, data = small_tar(form)
    for packed in (data, gzip.compress(data), zstandard.compress(data)):
        assert read_members(packed) == entries
        assert all(read_members(packed[:offset]) in (None, entries) for offset in range(len(packed)))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_damaged_header_gives_all_or_fails(form):
    entries, data = small_tar(form)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        listed = archive.getmembers()
    chance = np.random.default_rng(0)
    for header in {offset for member in listed for offset in (member.offset, member.offset_data - 512)}:
        assert read_members(data[:header] + bytes(512) + data[header + 512 :]) is None
        assert read_members(data[:header] + bytes(30720 - header)) is None
        for at in range(header, header + 512):
            flipped = bytes([data[at] ^ 1 << chance.integers(8)])
            assert read_members(data[:at] + flipped + data[at + 1 :]) in (None, entries)
