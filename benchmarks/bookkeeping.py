"""planning and status at COYO's size, 74,752 shards, of which 70,000 are done"""

import bisect
import contextlib
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from benchmarks import inputs
from benchmarks.harness import judge, timed
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import read_plan, write_plan
from shardencode.ledger.records import build_receipt, name_of
from shardencode.ledger.state import Ledger, commit_path, encoded
from shardencode.planning.input import Input
from shardencode.storage import Location
from tests.support.servers import Handler, http_server

SHARDS, DONE = 74_752, 70_000


def shardencode(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "shardencode", *map(str, arguments)], text=True)


def job(root: object, *more: str) -> list[object]:
    """Pass-through only, so that no model is hashed or imported."""
    stored = ['output.fields={json="input.meta"}', *more]
    return [
        "job.toml",
        "--input",
        f"{root}/in/{{00000..{SHARDS - 1}}}.tar",
        "--output",
        f"{root}/out",
        *inputs.settings(*stored),
    ]


def pretend_progress(out: Path) -> None:
    ledger = Ledger(Location(path=str(out)).store)
    manifest, counts = ledger.manifest(), {"written": 9_997, "skipped": [("k", "undecodable image")] * 3}
    for name in ("receipts", "commits"):
        (out / "_shardencode" / name).mkdir()
    for shard in read_plan(ledger, None)[:DONE]:
        made_from = {"size": shard.size, "fingerprint": str(shard.fingerprint)}
        receipt = build_receipt(shard, manifest, **counts, notes={}, files=[], fields={}, input=made_from, details={})
        Path(ledger.url(name_of(receipt).path)).write_bytes(encoded(receipt))
        Path(ledger.url(commit_path(shard.number, 1))).touch()
        (out / f"{shard.name}.tar").touch()


def pretend_moved(out: Path, arguments: list[object]) -> None:
    """As the first run after a move leaves the plan. That run looks at every shard, which is not counted here."""
    ledger, moved = Ledger(Location(path=str(out)).store), job_of(parse(["run", *map(str, arguments)]))
    before = read_plan(ledger, None)
    now = {shard.name: shard for shard in Input.of(moved).plan(before).shards}
    shards = (
        replace(old, fingerprint=now[old.name].fingerprint, part=now[old.name].part, moved_from=[old.fingerprint])
        for old in before
    )
    write_plan(ledger, list(shards))


def folder_as_bucket(folder: Path, counts: Counter[str]) -> type[Handler]:
    """Just enough of S3 to count requests. A real server would take many minutes to fill."""
    keys = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

    class Bucket(Handler):
        def serve(self) -> None:
            url = urlsplit(self.path)
            query, path = parse_qs(url.query), folder / unquote(url.path).removeprefix("/bucket/")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            counts["listing pages" if "list-type" in query else "other requests"] += 1
            if "list-type" in query:
                self.list(query["prefix"][0], "delimiter" in query, query.get("continuation-token", [""])[0])
            elif self.command in ("GET", "HEAD"):
                self.answer(*((200, path.read_bytes()) if path.is_file() else (404,)))
            else:  # Any write, which for a plan of this size is multipart.
                self.answer(200, b"<Result><UploadId>1</UploadId></Result>", {"ETag": "e"})

        def list(self, prefix: str, is_flat: bool, after: str) -> None:
            rest = keys[bisect.bisect(keys, max(after, prefix)) : bisect.bisect(keys, prefix + "~")]
            page = [key for key in rest if not is_flat or "/" not in key[len(prefix) :]][:1001]
            about = "<Size>0</Size><ETag>e</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
            items = "".join(f"<Contents><Key>{key}</Key>{about}</Contents>" for key in page[:1000])
            if page[1000:]:
                items += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page[999]}</NextContinuationToken>"
            self.answer(200, f"<ListBucketResult>{items}</ListBucketResult>".encode())

    return Bucket


def run(folder: Path) -> bool:
    with contextlib.chdir(folder):
        return _run(folder)


def _run(folder: Path) -> bool:
    (folder / "job.toml").touch()
    (folder / "in").mkdir()
    for number in range(SHARDS):
        (folder / f"in/{number:05d}.tar").touch()
    holds = [judge("seconds for the first plan", [timed(shardencode, "prepare", *job(folder))], most=10)]
    pretend_progress(folder / "out")
    for command in ("prepare", "status"):
        holds.append(
            judge(f"seconds for {command}", [timed(shardencode, command, *job(folder)) for _ in range(3)], most=10)
        )
    counts: Counter[str] = Counter()
    with http_server(folder_as_bucket(folder, counts)) as url:
        on_s3 = job("s3://bucket", f"input.endpoint_url={url}", f"output.endpoint_url={url}")
        pretend_moved(folder / "out", on_s3)
        for command in (["prepare"], ["status", "--json"]):
            counts.clear()
            printed = shardencode(*command, *on_s3)
            judge(f"listing pages for {command[0]} on S3", [counts["listing pages"]])
            holds.append(judge("  and other requests", [counts["other requests"]], most=1000))
    report = json.loads(printed)
    assert (report["shards"]["done"], report["samples"]["written"]) == (DONE, DONE * 9_997)
    assert not report["samples"]["exact"]
    return all(holds)
