"""The commit alone, with writers whose every request to the storage is put in an order of the test's choice."""

import contextlib
import errno
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.outside import Outside

from shardencode.errors import ShardFailed
from shardencode.ledger import commit
from shardencode.ledger.draft import Draft, DraftFiles, Overtaken
from shardencode.ledger.marks import finish_commits
from shardencode.ledger.records import build_receipt
from shardencode.ledger.state import Ledger
from shardencode.options import build
from shardencode.shard import Shard, fingerprint
from shardencode.storage import Location, WritingPool

POOL = WritingPool(1, 5 << 20)


def store_at(place):
    return build(Location, {"path": str(place)}, "output").store


class Killed(BaseException):
    """Ends a writer, which then cleans up nothing."""


class Stepping:
    """A store that calls `step` before each request."""

    def __init__(self, place, step):
        self._store, self._step = store_at(place), step

    def __getattr__(self, name):
        member = getattr(self._store, name)
        if name == "url" or not callable(member):
            return member
        return lambda *arguments, **more: self._step(name) or member(*arguments, **more)


def contents(version, writer):
    """Every version of the input has two files in common with the others, and one of its own."""
    return {name: f"{name} of {version} by {writer}".encode() for name in ("a", "b", f"only{version}")}


def write(place, version, writer, step=lambda _: None):
    """Whether this writer has won."""
    ledger = Ledger(Stepping(place, step))
    shard = Shard(name="s", number=0, size=1, fingerprint=fingerprint("in", version), part=None)
    draft, files = Draft(ledger, shard, [], "attempt", writer), DraftFiles(ledger, POOL)
    about = {
        "written": 1,
        "skipped": [],
        "notes": {},
        "fields": {},
        "input": {"size": 1, "fingerprint": str(shard.fingerprint)},
    }
    about["details"] = {"rank": f"{version}.{writer}"}
    try:
        draft.begin()
        for name, data in contents(version, writer).items():
            files.create(name).write(data)
        draft.commit(files, lambda stored: build_receipt(shard, {"created": ""}, files=stored, **about))
    except (Overtaken, ShardFailed):
        files.abort()
        draft.end()
        return False
    draft.end()
    return True


def assert_sound(outside):
    """Returns the version and the writer that the receipt names, if there is one."""
    receipts, files = outside.true_receipts(), outside.data_files()
    assert {"a", "b"} <= files.keys() and len(receipts) <= 1
    author = tuple(map(int, receipts[0]["rank"].split("."))) if receipts else None
    assert not author or files == contents(*author)
    return author


def killing_at(step):
    steps = itertools.count()

    def count(_):
        if next(steps) >= step:
            raise Killed

    return count


@pytest.fixture
def one_thread_a_writer(monkeypatch):
    monkeypatch.setattr(commit, "in_parallel", lambda function, items, *_: map(function, items))
    monkeypatch.setattr(commit, "_PAUSES", (0,))


@pytest.mark.parametrize("place", ["folder", "seaweed"], indirect=True)
def test_a_kill_at_each_step_leaves_the_old_files_or_a_commit_that_anyone_finishes(place, one_thread_a_writer):
    old, new, outcomes = (0, 0), (1, 1), []
    for step in itertools.count():
        outside = Outside(output := f"{place}{step}")
        assert write(output, *old)
        with contextlib.suppress(Killed):
            assert write(output, *new, killing_at(step))
            break
        at_once = assert_sound(outside)
        finish_commits(Ledger(store_at(output)))
        outcomes.append((at_once, assert_sound(outside)))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(old, old), (old, new), (None, new), (new, new)]


class Turnstile:
    """Lets one writer make one request at a time."""

    def __init__(self, count):
        self._may_go, self._has_stopped = [threading.Semaphore(0) for _ in range(count)], threading.Semaphore(0)
        self.running, self.killed = list(range(count)), set()

    def run(self, writer, task):
        def step(_):
            if writer not in self.killed:
                self._has_stopped.release()
                self._may_go[writer].acquire()
            if writer in self.killed:
                raise Killed

        self._may_go[writer].acquire()
        try:
            with contextlib.suppress(Killed):
                return task(step)
        finally:
            self.running.remove(writer)
            self._has_stopped.release()

    def let_go(self, writer):
        self._may_go[writer].release()
        self._has_stopped.acquire()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 30))))
def test_in_any_order_of_requests_the_receipt_describes_one_writers_files(out, one_thread_a_writer, seed):
    chance, place, outside = random.Random(seed), str(out), Outside(str(out))
    versions, turnstile = [1, 1, 1, 2, 2, 3], Turnstile(6)
    write(place, 0, 0)
    with ThreadPoolExecutor(len(versions)) as pool:
        tasks = [lambda step, v=version, w=writer: write(place, v, w, step) for writer, version in enumerate(versions)]
        results = [pool.submit(turnstile.run, *each) for each in enumerate(tasks)]
        try:
            while turnstile.running:
                # Only writers of the oldest two versions run, as an input does not return to an earlier state.
                oldest = versions[turnstile.running[0]]
                writer = chance.choice([w for w in turnstile.running if versions[w] <= oldest + 1])
                if chance.random() < 0.03:
                    turnstile.killed.add(writer)
                for _ in range(chance.choice([1, 1, 2, 5, 20])):
                    if writer in turnstile.running:
                        turnstile.let_go(writer)
                        assert_sound(outside)
        finally:
            turnstile.killed.update(range(len(versions)))
            while turnstile.running:
                turnstile.let_go(turnstile.running[0])
    assert any(result.result() is not False for result in results)
    finish_commits(Ledger(store_at(place)))
    assert assert_sound(outside)


def meeting_at_the_decision(barrier):
    creations = itertools.count()  # The first is of the writer's mark.

    def step(request):
        if request == "write_new" and next(creations) == 1:
            barrier.wait(30)

    return step


@pytest.mark.parametrize("place", ["folder", "seaweed"], indirect=True)
def test_of_eight_writers_at_once_one_wins_and_none_leaves_a_file(place):
    outside = Outside(place)
    for version in range(5):
        barrier = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            steps = [meeting_at_the_decision(barrier) for _ in range(8)]
            won = list(pool.map(write, [place] * 8, [version] * 8, range(8), steps))
        assert won.count(True) == 1 and assert_sound(outside) == (version, won.index(True))
        assert not outside.temporary_files() and not outside.names("_shardencode/working/")


def test_a_link_that_worked_and_was_reported_as_refused_still_wins(out, monkeypatch):
    """NFS repeats a request whose answer was lost, and the second try finds the name taken."""

    def twice(*paths, link=os.link):
        link(*paths)
        link(*paths)

    monkeypatch.setattr(os, "link", twice)
    assert write(str(out), 0, 0) and assert_sound(Outside(str(out))) == (0, 0)


def test_a_conditional_write_whose_answer_was_lost_still_wins(bucket, proxy):
    faults = iter(["lose answer"])
    proxy.rule = lambda request: next(faults, None) if request.method == "PUT" and "/commits/" in request.path else None
    assert write(f"{bucket.url}/out", 0, 0) and not [*faults] and assert_sound(Outside(f"{bucket.url}/out")) == (0, 0)


def test_a_fault_is_not_taken_for_a_lack_of_conditional_writes(out, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "link", fail)
    with pytest.raises(ShardFailed, match="Input/output error"):
        store_at(out).write_new("name", b"data")


def test_a_commit_whose_new_files_were_cleared_away_keeps_the_old_ones(out, one_thread_a_writer):
    def kill_after_the_decision(request):
        if list(out.glob("_shardencode/commits/*.2.json")):
            raise Killed

    write(str(out), 0, 0)
    with pytest.raises(Killed):
        write(str(out), 1, 1, kill_after_the_decision)
    next(path for path in out.glob("_shardencode/partial/*") if path.read_bytes().startswith(b"b of")).unlink()
    finish_commits(Ledger(store_at(out)))
    assert assert_sound(Outside(str(out))) == (0, 0)
    assert write(str(out), 1, 2) and assert_sound(Outside(str(out))) == (1, 2)
