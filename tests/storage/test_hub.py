"""hf:// as an input and as an output, on a stand-in whose branch moves."""

import json
import re
import tempfile
from pathlib import Path

from support.cases import tar
from support.commands import finish, start
from support.data import colour, members, probe
from support.hub import expect_loopback
from support.servers import Handler, http_server

from shardencode import Dataset
from shardencode.storage import base

FIRST, SECOND = "a" * 40, "b" * 40
TARS = {
    commit: tar([m for n in range(9) for m in members(str(n), first + n)])
    for commit, first in [(FIRST, 0), (SECOND, 20)]
}


def moving_hub(requests):
    """`main` moves on after the first range of the file."""

    class Serve(Handler):
        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            head = SECOND if any("/resolve/" in path for path in requests) else FIRST
            requests.append(path := self.path.partition("?")[0])
            commit = next((commit for commit in TARS if commit in path), head)
            if "/resolve/" in path:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                return self.answer(206, TARS[commit][first : last + 1])
            about = [{"type": "file", "path": "0.tar", "size": len(TARS[commit]), "oid": commit}]
            about = about if path.endswith((commit, "main")) and b"_shardencode" not in body else []
            is_listing = "/tree/" in path or "/paths-info/" in path
            return self.answer(200, json.dumps(about if is_listing else {"id": "me/set", "sha": commit}).encode())

    return Serve


def in_small_ranges():
    expect_loopback()
    base._BLOCK, base._BLOCKS_AHEAD = 4096, 1


def run(requests, source, output):
    with http_server(moving_hub(requests)) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": tempfile.mkdtemp(dir="."), "HF_HUB_DISABLE_XET": "1"}
        arguments = probe(source, output, run__workers=0, input__retries=0)
        return finish(start("run", *arguments, before=in_small_ranges, env=env, log="log"))


def test_a_run_reads_one_commit_although_the_branch_moves():
    assert len(TARS[FIRST]) == len(TARS[SECOND])
    assert run(requests := [], "hf://datasets/me/set", "out") == 0, Path("log").read_text()
    assert [sample["probe.colour"].tolist() for sample in Dataset("out")] == [colour(n) for n in range(9)]
    assert sum("/resolve/" in path for path in requests) > 2


def test_the_hub_is_refused_as_an_output(source):
    assert run([], source, "hf://datasets/me/set") == 2
    assert "shardencode export OUTPUT hf://" in Path("log").read_text()
