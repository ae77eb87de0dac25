"""Changing the filters of an output."""

import shlex
import shutil
from pathlib import Path

import pytest
from support.commands import cli, sets, status
from support.counting import counted, job
from support.data import data_files, members, write_shards, write_tar

import shardencode
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.errors import Error, UsageError
from shardencode.planning import refiltering
from shardencode.planning.setup import join


def keeping(field="json.n", **conditions):
    return sets(**{f"filters__good__{key}": value for key, value in {"field": field, **conditions}.items()})


def numbers(output="out"):
    return [sample["json"]["n"] for sample in shardencode.Dataset(output)]


def state(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def encoded(source):
    """Samples 3 to 14, of three shards of five."""
    cli("run", *job(), *keeping(min=3))


def test_a_filter_is_loosened_tightened_and_removed(monkeypatch, out):
    assert counted(monkeypatch, *job(), *keeping(min=1))[0] == {"picture": 2, "text": 2, "decoded": 2}
    counts, result = counted(monkeypatch, *job(), *keeping(min=6))
    assert counts == {} and "removes 5 of the 14 samples" in result.err
    assert numbers() == list(range(6, 15)) and status(out)["samples"]["filtered"] == 6
    assert "Nothing to encode" in cli("run", *job(), *keeping(min=6)).out
    assert counted(monkeypatch, *job(filters__good=False))[0]["picture"] == 6
    cli("run", *job("fresh"))
    assert (
        data_files(out) == data_files(Path("fresh"))
        and "filters." not in (out / "_shardencode/manifest.json").read_text()
    )
    cli("verify", out, "--deep")


def test_a_resume_that_forgets_a_set_is_stopped_and_an_edited_job_file_is_not(out):
    before, arguments = state(out), job()
    *_, change, go_on = cli("run", *arguments, code=2).err.splitlines()
    assert state(out) == before and change.endswith("--set filters.good=false")
    assert "Nothing to encode" in cli("run", *arguments, *shlex.split(go_on)[-2:]).out
    Path("job.toml").write_text(f'{Path("job.toml").read_text()}[filters.good]\nfield = "json.n"\nmin = 1')
    cli("run", *arguments, *shlex.split(cli("run", *arguments, code=2).err.splitlines()[-2])[-2:])
    assert "Nothing to encode" in cli("run", *arguments).out and numbers() == list(range(1, 15))
    Path("job.toml").write_text(Path("job.toml").read_text().replace("min = 1", "min = 2"))
    cli("run", *arguments)
    assert numbers() == list(range(2, 15))


@pytest.mark.parametrize(
    ("filters", "lost"),
    [(keeping(min=10), 7), (keeping(max=2), 12), (keeping("json.m", min=3), 12), (keeping("txt", min=3), 12)],
    ids=["strict", "the opposite", "misspelt", "no number"],
)
def test_most_of_an_output_is_not_erased_unasked(out, filters, lost):
    before = state(out)
    error = cli("run", *job(input__allow_missing=True), *filters, "--end-shard", 0, "--start-shard", 0, code=2).err
    assert f"would erase {lost} of the 12 samples" in error and "filters.good" in error and state(out) == before


def test_it_is_when_asked_also_from_a_shard_that_has_a_bad_sample(source):
    write_tar(source / "00001.tar", [*members("a", 5), *members("b", 6), ("c.png", b"junk"), ("c.json", b'{"n": 99}')])
    cli("run", *job(), *keeping(min=3))
    assert "--set run.allow_erasing=true" in cli("run", *job(), *keeping(min=13), code=2).err
    cli("run", *job(run__allow_erasing=True), *keeping(min=13))
    assert numbers() == [13, 14]


def test_a_large_output_is_judged_by_some_of_its_shards(monkeypatch):
    monkeypatch.setattr(refiltering, "_MOST_TRIED", 2)
    error = cli("run", *job(), *keeping(min=9), code=2).err
    assert "tried on 2 shards" in error and "would erase about 10 of the 12" in error


def test_a_half_finished_change_is_unfinished_to_all(monkeypatch, out):
    Path("more.toml").write_text('encoders.more.type = "support.counting:Letters"\nrun.workers = 0')
    cli("run", "more.toml", "--output", "more", *sets(output__extends="out"))
    plan = (out / "_shardencode/plan.json").read_bytes()
    cli("run", *job(), *keeping(min=1, max=13), "--start-shard", 0, "--end-shard", 0)
    (out / "_shardencode/plan.json").write_bytes(plan)  # As a run with the old filters may, that began earlier.
    assert status(out)["shards"] | {"done": 1, "stale": 2} == status(out)["shards"]
    for read in (lambda: list(shardencode.Dataset(out)), lambda: shardencode.Loader(out, 2), lambda: numbers("more")):
        with pytest.raises(Error, match="unfinished: 2 of 3"):
            read()
    cli("export", out, "arrays", code=1)
    cli("verify", out, code=1)
    with pytest.raises(UsageError, match=r"filters\.good"):
        join(job_of(parse(["run", *job(), *keeping(min=3)])), [1])

    counts, result = counted(monkeypatch, *job(), *keeping(min=3))
    assert counts == {} and "Encoded 1 shard" in result.out and numbers() == list(range(3, 15))
    assert counted(monkeypatch, "more.toml", "--output", "more", *sets(output__extends="out"))[0] == {}


def test_a_shard_whose_input_is_gone_stops_the_change(source, out):
    (source / "00001.tar").unlink()
    assert "shards 1 is gone" in cli("run", *job(input__allow_missing=True), *keeping(min=1), code=2).err
    assert numbers() == list(range(3, 15))


def test_other_filters_do_not_let_another_dataset_in_and_do_not_hide_a_move(monkeypatch, source):
    other = write_shards(Path("other"), each=6)
    assert "from another input" in cli("run", *job(source=other), *keeping(min=1), code=2).err
    for shard in range(3):
        write_tar(Path(f"with/{shard}.tar"), [*members("a", shard), ("a.cls", b"%d" % shard)])
    cli("run", *job("second", "with"))
    shutil.copytree("with", "moved", copy_function=shutil.copy)
    assert counted(monkeypatch, *job("second", "moved"), *keeping("cls", min=1))[0] == {}
    assert numbers("second") == [1, 2]


def test_a_field_that_no_sample_has_is_named_although_shards_are_finished():
    assert "Did you mean json.n?" in cli("run", *job(), *keeping("json.m", min=3, missing="keep"), code=2).err


def test_a_selection_may_drop_most_and_what_extends_it_encodes_only_the_new(monkeypatch):
    Path("empty.toml").write_text("")
    Path("more.toml").write_text('encoders.more.type = "support.counting:Colour"\nrun.workers = 0')
    for top, counts, kept in ((1, 12, 12), (0.25, 0, 3), (0.5, 3, 6)):
        cli("run", "empty.toml", "--output", "best", *sets(output__extends="out"), *keeping(top=top))
        assert numbers("best") == list(range(15 - kept, 15))
        more = ["more.toml", "--output", "more", *sets(output__extends="best")]
        if kept == 3:
            assert "would erase 9 of the 12 samples" in cli("run", *more, code=2).err
            more += sets(run__allow_erasing=True)
        assert counted(monkeypatch, *more)[0].get("more", 0) == counts and numbers("more") == numbers("best")
