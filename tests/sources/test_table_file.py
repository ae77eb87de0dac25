"""What reading a Parquet or Feather file costs in memory and in downloads."""

import gzip
import hashlib
import json
import os
import resource
import tempfile
import urllib.parse
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from support.commands import finish, start
from support.hub import expect_loopback
from support.layouts import RED, flat, job, parquet_of, run, skipped, write, written
from support.servers import Handler, http_server

from shardencode.planning.checksums import GLIMPSE_BYTES


def cap_memory():
    limit = psutil.Process().memory_info().data + (600 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def zeros(size):
    return pa.Array.from_buffers(
        pa.binary(), 1, [None, pa.array([0, size], "int32").buffers()[1], pa.py_buffer(bytes(size))]
    )


@pytest.mark.slow
def test_cells_that_unpack_to_a_great_size_stay_under_a_cap_on_memory():
    write({"good.parquet": parquet_of([{"image": flat(RED), "text": "red"}])})
    huge = pa.table({"image": zeros(300 << 20), "text": ["huge"]})
    pq.write_table(huge, "in/huge.parquet", compression="zstd", use_dictionary=False, write_statistics=False)
    feather.write_feather(huge, "in/huge_too.arrow", "zstd")
    # A dictionary holds one large cell for all rows.
    repeated = pa.DictionaryArray.from_arrays(np.zeros(32, "int32"), zeros(40 << 20))
    pq.write_table(pa.table({"image": repeated}), "in/repeated.parquet", compression="zstd", store_schema=False)
    assert sum(path.stat().st_size for path in Path("in").iterdir()) < 100_000
    arguments = job("parquet", run__max_sample_mb=8, run__max_bad_fraction=1)
    assert finish(start("run", *arguments, log="log", before=cap_memory)) == 1
    log = Path("log").read_text()
    assert all(f"{name} is refused" in log for name in ("huge.parquet", "huge_too.arrow")) and "max_expansion" in log
    assert list(written(allow_unfinished=True).values()) == [(RED, "red")]
    assert [reason[:16] for reason in skipped().values()] == ["sample too large"] * 32


def one_cell_for_all_rows(name, in_list=False, **options):
    text = pa.DictionaryArray.from_arrays(np.zeros(1024, "int32"), ["x" * (4 << 20)])
    table = pa.table({name: ["a.png", *map(str, range(1023))], "text": text})
    table = pa.table({name: ["a.png"], "text": pa.ListArray.from_arrays([0, 1024], text)}) if in_list else table
    pq.write_table(table, buffer := pa.BufferOutputStream(), compression="zstd", write_statistics=False, **options)
    return buffer.getvalue().to_pybytes()


def nested_aliases(last):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(10)]
    return "\n".join(["---", *lines, last, "---"])


BOMBS = {
    "join": lambda: {"t.parquet": one_cell_for_all_rows("key", store_schema=False)},
    "join of a dictionary": lambda: {"t.parquet": one_cell_for_all_rows("key")},
    "join of a list": lambda: {"t.parquet": one_cell_for_all_rows("key", True, store_schema=False)},
    "join of one line": lambda: {"t.jsonl.gz": gzip.compress(b" " * (1 << 24)) * 100},
    "metadata": lambda: {"metadata.parquet": one_cell_for_all_rows("file_name", store_schema=False)},
    "card": lambda: {"README.md": nested_aliases("configs:\n- config_name: *a9")},
}


@pytest.mark.parametrize("case", BOMBS)
@pytest.mark.slow
def test_a_small_table_or_card_that_would_take_all_memory_is_refused(case):
    [name] = files = BOMBS[case]()
    write({"a.png": flat(RED)} | files)
    arguments = job("folder", **{"input__join": f"in/{name}"} if "join" in case else {})
    assert finish(start("run", *arguments, log="log", before=cap_memory)) == 2
    log = Path("log").read_text()
    assert name in log and ("aliases" if case == "card" else "run.max_expansion") in log


def test_a_row_over_the_limit_is_skipped_by_its_key():
    write(
        {
            "0.parquet": parquet_of(
                [{"key": k, "image": flat(RED) + bytes(n), "text": k} for k, n in (("a", 2 << 20), ("b", 0))]
            )
        }
    )
    run("parquet", run__max_sample_mb=1)
    assert written() == {"b": (RED, "b")} and "run.max_sample_mb" in skipped()["a"]


def dataset_handler(files, sent):
    """Serves the files as the Hub serves the dataset me/set, and notes the size of each download."""

    def about(name):
        return {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}

    class Serve(Handler):
        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            path, _, query = urllib.parse.unquote(self.path).partition("?")
            if "/resolve/" in path:
                data = files[path.partition("/resolve/" + "a" * 40 + "/")[2]]
                first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data) - 1}")[6:].split("-"))
                sent.append(len(data := data[first : last + 1]))
                return self.answer(206 if "Range" in self.headers else 200, data)
            if "/paths-info/" in path:
                answer = [about(name) for name in urllib.parse.parse_qs(body)["paths"] if name in files]
            elif "/tree/" in path:
                folder = path.partition("/tree/" + "a" * 40)[2].strip("/")
                is_deep = "recursive=true" in query.lower()
                answer = [about(n) for n in files if n.rpartition("/")[0] == folder or (is_deep and not folder)]
                answer += [] if folder else [{"type": "directory", "path": "data", "oid": "0" * 40}]
            else:
                answer = {"id": "me/set", "sha": "a" * 40}
            return self.answer(200, json.dumps(answer).encode())

    return Serve


@pytest.mark.parametrize(("rows", "size", "group"), [(120, 100_000, 10), (40, 300_000, 40), (10, 3_000, 10)])
@pytest.mark.slow
def test_a_file_on_the_hub_is_downloaded_once(rows, size, group):
    table = [{"image": {"bytes": flat(RED) + os.urandom(size), "path": f"{n}.png"}, "text": "red"} for n in range(rows)]
    files = {"data/train-00000-of-00001.parquet": parquet_of(table, row_group_size=group), "README.md": b"words"}
    with http_server(dataset_handler(files, sent := [])) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": tempfile.mkdtemp(dir="."), "HF_HUB_DISABLE_XET": "1"}
        arguments = job("parquet", "hf://datasets/me/set", output__type="parquet", input__retries=0)
        assert finish(start("run", *arguments, before=expect_loopback, env=env)) == 0
    assert list(written().values()) == [(RED, "red")] * rows
    assert sum(sent) < 1.05 * sum(map(len, files.values())) + GLIMPSE_BYTES and len(sent) < 10
