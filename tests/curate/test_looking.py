import base64
import io
import re
import shutil
from pathlib import Path

from PIL import Image
from support.commands import cli, sets
from support.data import flat_png, write_tar

LOOKS = """
import numpy, shardencode

class Looks(shardencode.Encoder):
    outputs = ("score", "vector")

    def prepare(self, sample):
        red = sample.image.getpixel((0, 0))[0] // 10
        return {"score": numpy.float32(red), "vector": numpy.eye(20, dtype="float32")[red % 18]}

    def encode(self, batch):
        return batch
"""


def shown(page, title):
    """The value, the key and the picture's number of each sample under that title."""
    part = re.split("<h3>|</section>", page.partition(f"<h3>{title}")[2])[0]
    found = re.findall(r'base64,([^"]+)">\s*<figcaption><b>(.*?)</b><code>(.*?)</code>', part)
    return [
        (value, key, round(Image.open(io.BytesIO(base64.b64decode(data))).getpixel((0, 0))[0] / 10))
        for data, value, key in found
    ]


def test_the_report_shows_a_scores_ends_its_threshold_and_the_duplicates():
    for shard in range(2):
        write_tar(Path(f"in/{shard}.tar"), [(f"<i>{n}.png", flat_png(10 * n)) for n in range(shard, 20, 2)])
    Path("looks.py").write_text(LOOKS)
    Path("looks.toml").write_text('encoders.e.type = "looks.py:Looks"\n[output.fields]\ns = "e.score"\nv = "e.vector"')
    Path("best.toml").write_text('filters.best = {field = "s", top = 0.25}\noutput.extends = "a/out"')
    cli("run", "looks.toml", "--input", "in", "--output", "a/out", *sets(run__workers=0))
    cli("dedup", "a/out", "copies.csv")
    cli("run", "best.toml", "--output", "b/out")

    first, second, again = (cli("report", output).out.strip() for output in ("a/out", "b/out", "a/out"))
    assert first == again != second and Path(first).name == "shardencode-report.html"
    assert "Around the median" in Path(first).read_text()
    page = Path(second).read_text()
    for title, numbers in {
        "Lowest": range(6),
        "Around filters.best.top = 0.25": range(12, 18),
        "Highest": range(14, 20),
    }.items():
        assert shown(page, title) == [(str(n), f"&lt;i&gt;{n}", n) for n in numbers]
    groups = [(value, number) for value, _, number in shown(page, "The largest groups")]
    assert groups == [("kept", 0), ("1.000", 18), ("kept", 1), ("1.000", 19)]
    assert page.partition("<h2>Score")[0].count("<img") == 5

    shutil.rmtree("in")
    page = Path(cli("report", "b/out").out.strip()).read_text()
    assert "<img" not in page and "<b>19</b>" in page
