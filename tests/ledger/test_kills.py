import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
import time

import pytest
from support.commands import cli, die_at_step, finish, start, status
from support.data import data_files, members, probe, read_tar, receipts, write_shards, write_tar


def assert_only_whole_files(out, clean):
    present = data_files(out)
    assert all(clean[name] == data for name, data in present.items())
    assert all(file["name"] in present for receipt in receipts(out) for file in receipt["files"])


def test_a_kill_at_each_step_of_a_redo_never_leaves_old_data_done(tmp_path):
    source = write_shards(tmp_path / "in", shards=1, each=2)
    write_tar(source / "00000.tar", members("old", 1))
    cli("run", *probe(source, "old", run__workers=0))
    write_tar(source / "00000.tar", members("new", 2))
    for step in itertools.count():
        out = shutil.copytree("old", tmp_path / f"out{step}")
        code = finish(start("run", *probe(source, out, run__workers=0), before=functools.partial(die_at_step, step)))
        assert not status(out)["shards"]["done"] or list(read_tar(out / "00000.tar")) == ["new"]
        cli("run", *probe(source, out, run__workers=0))
        assert list(read_tar(out / "00000.tar")) == ["new"] and len(receipts(out)) == 1
        if code == 0:
            break
    assert step > 20


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 4))))
def test_chaos_ends_with_the_tars_of_an_undisturbed_run(tmp_path, out, seed):
    chance, source = random.Random(seed), write_shards(tmp_path / "in", shards=7, each=9)
    cli("run", *probe(source, tmp_path / "clean", run__workers=0))
    clean, codes = data_files(tmp_path / "clean"), []
    cli("prepare", *probe(source, out))
    for is_last in (False, False, False, True):
        count, ranks = chance.randint(1, 4), []
        for rank in range(count):
            at_step = not is_last and (not codes or chance.random() < 0.5)
            before = functools.partial(die_at_step, chance.randrange(30)) if at_step else None
            arguments = probe(source, out, "--rank", f"{rank}/{count}", run__workers=chance.randrange(3))
            ranks.append((start("run", *arguments, before=before, env={"PROBE_SECONDS": "0.01"}), at_step))
        for process, at_step in ranks:
            if not is_last and not at_step:
                time.sleep(chance.uniform(0, 0.25))
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        codes += [finish(process) for process, _ in ranks]
        assert_only_whole_files(out, clean)
    assert data_files(out) == clean and not any(codes[-count:]) and -signal.SIGKILL in codes
    cli("verify", out, "--deep")
