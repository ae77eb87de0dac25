import json
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import models
from support.commands import cli, finish, sets, start
from support.data import members, probe, write_imagenet, write_shards, write_tar
from support.hub import Hub, commit_in_pairs, limit_folders
from support.layouts import write
from support.outputs import numbered, values
from support.servers import http_server
from support.tables import write_table

from shardencode.export.hub_paths import within_limit


def push(url, out, before=commit_in_pairs):
    """The Hub's client reads its settings when it is imported, so it gets a process of its own."""
    env = {"HF_ENDPOINT": url, "HF_HOME": tempfile.mkdtemp(dir="."), "HF_TOKEN": "hf_dummy", "HF_HUB_DISABLE_XET": "1"}
    return finish(start("export", out, "hf://datasets/me/set", log="log", before=before, env=env))


@pytest.mark.slow
def test_a_hub_export_resumes_and_loads_as_splits(tmp_path, out):
    import datasets

    write_imagenet(tmp_path / "in")
    model = models.clip(tmp_path / "model")
    more = sets(encoders__clip__model=model, encoders__big__type="image", encoders__big__model="model")
    cli("run", "imagenet_clip", "--input", "in", "--output", out, *more, "--set", f'output.short_names."{model}"=b32')
    hub = Hub()
    hub.files["README.md"] = b"---\nlicense: mit\n---\nMy own words.\n"
    hub.refuses_upload = lambda number: number == 5
    with http_server(hub.handler) as url:
        assert push(url, out) == 1 and "Export again to resume" in (tmp_path / "log").read_text()
        assert len(hub.files) == 5 and b"not finished" in hub.files["README.md"]
        assert push(url, out) == 0
    assert hub.uploads == 9
    for name, data in hub.files.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(data)
    loaded = datasets.load_dataset(str(tmp_path / "clone"), cache_dir=str(tmp_path / "cache"))
    sizes = {"train": 3, "validation": 2, "test": 1}
    assert loaded.num_rows == {f"{short}_{split}": size for short in ("b32", "big") for split, size in sizes.items()}
    card = hub.files["README.md"].decode()
    assert all(words in card for words in ("My own words.", "license: mit", '"encoders.clip.normalize": true'))
    assert str(tmp_path) not in card and "not finished" not in card


@pytest.mark.parametrize("second", ["parquet", "npy"])
def test_a_chain_goes_to_the_hub_as_one_dataset_and_waits_when_told_to(tmp_path, second):
    import datasets

    kept = [0, 2, 3, 5]
    base = numbered(tmp_path, "parquet", [3, 3])
    Path("more.toml").write_text(f'output = {{type = "{second}", fields.better = "input.better"}}\nrun.workers = 0')
    more = sets(input__join=write_table("t.parquet", kept, key=int), input__join_key="key", run__max_bad_fraction=1)
    cli("run", "more.toml", "--output", "more", *sets(output__extends=base), *more)
    hub, refusals = Hub(), [True, False]
    hub.throttles = lambda path: "/commit/" in path and bool(refusals) and refusals.pop()
    with http_server(hub.handler) as url:
        assert push(url, "more") == 0
    assert hub.commits == 3 and not refusals and "waiting 1" in Path("log").read_text()
    write(hub.files, "clone")
    rows = list(datasets.load_dataset(str(tmp_path / "clone"), cache_dir="cache")["train"])
    assert [(row["txt"], len(row["better"]) - 1) for row in rows] == [(f'a "{n}"', n) for n in kept]
    assert [row.get("v") or row["v.npy"] for row in rows] == [values(n).tolist() for n in kept]
    assert second == "npy" or [row["n"] for row in rows] == kept


@pytest.mark.parametrize(("count", "hours"), [(75_000, 0), (250_000, 2)])
def test_many_files_take_few_commits_an_hour(monkeypatch, count, hours):
    from shardencode.export import hub_commits

    clock, commits = Counter(), []
    time = SimpleNamespace(monotonic=clock.total, sleep=lambda seconds: clock.update(slept=seconds))
    api = SimpleNamespace(create_repo=lambda *_, **__: None)
    api.create_commit = lambda _, operations, **__: commits.append((clock.total(), len(operations)))
    monkeypatch.setattr(hub_commits, "time", time)
    monkeypatch.setattr(hub_commits.hub, "HfApi", lambda: api)
    monkeypatch.setattr(hub_commits.Repository, "_sent", lambda *_: [SimpleNamespace(path_or_fileobj=b"")] * count)
    hub_commits.Repository("me/set").add(range(count))
    times, sizes = zip(*commits, strict=True)
    assert sum(sizes) == count and max(sizes) <= 1000 and clock.total() == 3600 * hours
    assert max(Counter(times).values()) <= 100


def listing(**splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n".encode()


@pytest.mark.parametrize(
    ("theirs", "code"),
    [
        ({"data/train-00000-of-00002.parquet": b"images"}, 2),
        ({"README.md": listing(train="pictures/*")}, 2),
        ({"README.md": listing(test="pictures/*"), "pictures/0.parquet": b"images"}, 0),
    ],
)
def test_a_hub_export_replaces_only_its_own_splits(tmp_path, source, out, theirs, code):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files |= theirs
    with http_server(hub.handler) as url:
        assert push(url, out) == code
        if code:
            assert hub.files == theirs and "did not write" in (tmp_path / "log").read_text()
            return
        write_tar(source / "00003.tar", members("more", 1))
        cli("run", *probe(source, out))
        assert push(url, out) == 0
    assert hub.files.keys() == {*theirs, *(f"data/train-0000{n}-of-00004.tar" for n in range(4))}
    assert b"pictures/*" in hub.files["README.md"] and b"data/train-*" in hub.files["README.md"]


def test_a_hub_export_hides_no_split_that_the_card_does_not_list(tmp_path, source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files |= {"test.csv": b"rows", ".gitattributes": b"", "assets/banner.png": b"picture", "LICENSE.txt": b"words"}
    hub.files["train/cats/1.jpg"] = b"picture"
    with http_server(hub.handler) as url:
        assert push(url, out) == 2 and "would hide test.csv, train/cats/1.jpg in" in (tmp_path / "log").read_text()
        del hub.files["test.csv"], hub.files["train/cats/1.jpg"]
        assert len(hub.files) == 3 and push(url, out) == 0


def test_a_hub_export_without_splits_is_not_mixed_with_an_earlier_one(tmp_path, source, out):
    cli("run", *probe(source, out, output__type="files"))
    cli("run", *probe(source / "00000.tar", "smaller", output__type="files"))
    hub = Hub()
    with http_server(hub.handler) as url:
        assert push(url, "smaller") == 0 and push(url, out) == 0
        before = dict(hub.files)
        assert push(url, "smaller") == 2 and "would be mixed" in (tmp_path / "log").read_text()
    assert hub.files == before


def test_a_second_export_that_stops_says_so_in_the_card_and_keeps_its_words(source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    with http_server(hub.handler) as url:
        assert push(url, out) == 0
        hub.files["README.md"] = hub.files["README.md"].replace(b"<!-- end -->", b"My words.")
        write_tar(source / "00003.tar", members("more", 1))
        cli("run", *probe(source, out))
        hub.refuses_upload = lambda _: True
        assert push(url, out) == 1
    assert b"not finished" in hub.files["README.md"] and b"My words." in hub.files["README.md"]


def test_a_card_edited_during_the_upload_keeps_the_edit(source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.refuses_upload = lambda _: hub.files.update({"README.md": hub.files["README.md"] + b"\nMeanwhile.\n"})
    with http_server(hub.handler) as url:
        assert push(url, out) == 0
    assert b"Meanwhile." in hub.files["README.md"] and b"not finished" not in hub.files["README.md"]


def test_a_card_that_may_not_be_read_names_the_token(tmp_path, source, out):
    cli("run", *probe(source, out))
    hub = Hub()
    hub.files["README.md"], answer = b"words", hub.answer
    hub.answer = lambda path, *rest: (403, b"") if "/resolve/" in path else answer(path, *rest)
    with http_server(hub.handler) as url:
        assert push(url, out) == 1
    assert "the Hub answered 403.\nSet HF_TOKEN" in (tmp_path / "log").read_text()


def fullest_folder(paths):
    entries = {tuple(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 2)}
    return max(Counter(entry[:-1] for entry in entries).values())


@pytest.mark.parametrize("pattern", ["data/train-{:05d}-of-12000.tar", "data/{}.npy", "data/images/{}/a.npz"])
def test_no_folder_gets_more_than_the_hub_allows(pattern):
    paths = [pattern.format(number) for number in range(12_000)]
    assert within_limit(paths[:10_000], []) == paths[:10_000]
    placed = within_limit(paths, [])
    assert fullest_folder(placed) <= 10_000 and len(set(placed)) == len(paths)
    assert [path.rpartition("/")[2] for path in placed] == [path.rpartition("/")[2] for path in paths]


@pytest.mark.parametrize("sink", ["parquet", "npy"])
@pytest.mark.slow
def test_an_export_that_outgrows_its_folder_moves_into_subfolders(tmp_path, out, sink):
    import datasets

    hub, settings = (
        Hub(),
        {"output__type": sink, "output__fields__txt": "input.text", "output__fields__c": "probe.colour"},
    )
    with http_server(hub.handler) as url:
        for shards in (1, 6):
            cli("run", *probe(write_shards(tmp_path / "in", shards, 1), out, run__workers=0, **settings))
            assert push(url, out, limit_folders) == 0
    names = [name for name in hub.files if name != "README.md"]
    assert len(names) == 6 * (3 if sink == "npy" else 1) and all(name.count("/") > 1 for name in names)
    if sink == "parquet":
        write(hub.files, "clone")
        loaded = datasets.load_dataset(str(tmp_path / "clone"), cache_dir="cache")
        assert list(loaded["train"]["txt"]) == [f"caption {n}" for n in range(6)] and fullest_folder(names) <= 4


@pytest.mark.parametrize(("sink", "name"), [("npy", "00000.probe.colour.npy"), ("webdataset", "00000.tar")])
def test_a_damaged_file_is_not_uploaded(tmp_path, source, out, sink, name):
    cli("run", *probe(source / "00000.tar", out, output__type=sink, run__workers=0))
    (out / name).write_bytes((out / name).read_bytes()[:-1] + b"!")
    hub = Hub()
    with http_server(hub.handler) as url:
        assert push(url, out) == 1
    assert name in (tmp_path / "log").read_text()
    assert (out / name).read_bytes() not in hub.blobs.values()
