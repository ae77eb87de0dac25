import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import cli, finish, start, status, until
from support.data import PROBE, colour, flat_png, probe, write_tar
from support.inputs import BAD, NAMES, image_bytes, write_loose

import shardencode
from shardencode import sinks, sources


def make_input(kind, folder):
    """Nine samples in three shards. Returns the input's name in the folder, the keys, and the job's settings."""
    folder.mkdir()
    rows = [{"file_name": name, "caption": f"caption {number}"} for number, name in enumerate(NAMES)]
    if kind == "webdataset":
        keys = [f"n{number}/{name[:-4]}" for number, name in enumerate(NAMES)]
        entries = [
            m for n, k in enumerate(keys) for m in ((f"{k}.png", image_bytes(n)), (f"{k}.txt", b"caption %d" % n))
        ]
        for shard in range(3):
            write_tar(folder / f"{shard}.tar", entries[6 * shard :][:6])
        return "", keys, {}
    if kind == "parquet":
        table = pa.Table.from_pylist([row | {"image": {"bytes": image_bytes(n)}} for n, row in enumerate(rows)])
        for shard in range(3):
            pq.write_table(table[3 * shard :][:3], folder / f"{shard}.parquet")
        return "", NAMES, {"input__key": "file_name"}
    write_loose(folder)
    if kind == "folder":
        for row in rows:
            (folder / f"{row['file_name']}.txt").write_text(row["caption"])
    elif kind == "manifest":
        (folder / "list").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        (folder / "list").write_text("file_name,caption\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    return "" if kind == "folder" else "/list", NAMES, {"input__shard_size": 3}


def through_a_kill_and_three_ranks(tmp_path, arguments, output, held):
    gate = tmp_path / "gate"
    process = start("run", *arguments, env={"PROBE_HOLD_AT": held, "PROBE_GATE": str(gate)})
    until(lambda: gate.with_suffix(".waiting").exists() and status(output)["shards"]["done"] == 1)
    os.kill(process.pid, signal.SIGKILL)
    finish(process)
    for rank in (2, 0, 1):
        cli("run", *arguments, "--rank", f"{rank}/3")
    cli("verify", output, "--deep")


IMAGE_SOURCES = sorted(sources.TYPES.keys() - {"numeric_csv", "random"})


@pytest.mark.parametrize("sink", sinks.TYPES)
@pytest.mark.parametrize("kind", IMAGE_SOURCES)
def test_the_contract(tmp_path, bucket, kind, sink):
    name, keys, settings = make_input(kind, tmp_path / "in")
    settings |= {"input__type": kind, "output__type": sink, "run__batch_size": 1}
    settings |= {"output__fields__colour": "probe.colour", "output__fields__txt": "input.text"}
    settings |= {"output__fields__png": "input.image"}
    output = f"{bucket.url}/out"
    through_a_kill_and_three_ranks(
        tmp_path, probe(bucket.upload(tmp_path / "in") + name, output, **settings), output, keys[5]
    )

    got = [(s["__key__"], s["colour"].tolist(), s["txt"], s["png"]) for s in shardencode.Dataset(output)]
    assert got == [(key, colour(n), f"caption {n}", flat_png(n)) for n, key in enumerate(keys) if n != BAD]
    assert cli("status", output, "--skipped").out.split("\t")[1] == keys[BAD]
    cli("export", output, "arrays")
    index, array = json.loads((tmp_path / "arrays/index.json").read_text()), np.load("arrays/colour.npy")
    assert [(key.removeprefix(f"{bucket.url}/in/"), array[row].tolist()) for key, row in index.items()] == [
        g[:2] for g in got
    ]


@pytest.mark.parametrize("sink", sinks.TYPES)
@pytest.mark.parametrize("kind", ["numeric_csv", "random"])
def test_the_contract_for_rows_of_numbers(tmp_path, bucket, kind, sink):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/t.csv").write_text("".join(f"{n},{'x' if n == BAD else 10 * n},5\n" for n in range(9)))
    settings = {"input__type": kind, "input__shard_size": 3, "output__type": sink, "run__batch_size": 1}
    settings |= {"encoders__probe__type": f"{PROBE.with_suffix('.py')}:RowProbe", "output__fields__row": "probe.colour"}
    more = ["--set", "input.rows={t=9}", "--set", "input.width=2"] if kind == "random" else []
    url, output = bucket.upload(tmp_path / "in") + "/t.csv", f"{bucket.url}/out"
    through_a_kill_and_three_ranks(tmp_path, probe(url, output, *more, **settings), output, "t-5")
    rows = {sample["__key__"]: sample["row"].tolist() for sample in shardencode.Dataset(output)}
    if kind == "random":
        cli("run", *probe(url, "again", *more, **settings))
        assert [sample["row"].tolist() for sample in shardencode.Dataset("again")] == list(rows.values())
        assert len(set(map(tuple, rows.values()))) == 9
    else:
        assert rows == {f"t-{n}": [n, 10 * n, 5] for n in range(9) if n != BAD}
