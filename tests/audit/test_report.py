import html
import os
import re
import shutil
import subprocess

import pytest
from support.commands import cli
from support.data import MODELS, flat_png, write_tar

from benchmarks import plain
from shardencode.audit.report import charts


def test_the_report_renders_and_captions_stay_text(tmp_path, source, out):
    attack = "<img src=x onerror=alert(1)><b id=injected>"
    write_tar(source / "00000.tar", [("<i id=injected>.png", flat_png(1)), ("<i id=injected>.txt", attack.encode())])
    (source / "<u id=injected>.tar").write_bytes(b"junk")
    cli("run", "coyo", "--input", source, "--output", out, "--resolution", 32, *MODELS, code=1)
    page = cli("report", out).out.strip()
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    quiet = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    quiet += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [browser, *quiet, "--dump-dom", f"file://{page}"], capture_output=True, text=True, timeout=120
    ).stdout
    assert html.escape(attack) in dom and 'id="injected"' not in dom
    assert dom.count('src="data:image/jpeg') == dom.count("<img") >= 3
    for words in ("3 of 4", "1 failed", "Throughput by rank", "Where the time went", "of 512 codes", plain.CLIP):
        assert words in dom


def test_one_failure_shows_among_75000_shards():
    drawn = charts.shard_map({number: "failed" if number == 51_234 else "done" for number in range(75_000)})
    ((first, last),) = re.findall(r'class="failed" title="shards (\d+) to (\d+)', drawn)
    assert int(first) <= 51_234 <= int(last) and len(drawn) < 200_000
