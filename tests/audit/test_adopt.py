import shutil
import tarfile
from pathlib import Path

from support.cases import tar
from support.commands import cli
from support.data import GOLDEN_MODELS, MODELS, data_files, members, probe, receipts, write_shards, write_tar

from benchmarks import plain


def test_an_old_output_is_adopted_and_completed(tmp_path, out):
    source = write_shards(tmp_path / "in", shards=6, each=4)
    old = [source / f"0000{number}.tar" for number in (0, 1, 3, 4)]
    plain.encode_shards(old, out, plain.real_models(GOLDEN_MODELS, "cpu"), 4, resolution=32)
    # The script drops an undecodable image, closes a short tar after an exception, and is cut off by a kill.
    kept = [member for number in range(4) for member in members(f"{number:06d}", number)]
    write_tar(source / "00000.tar", [*kept, ("bad.jpg", b"junk"), ("bad.txt", b"x")])
    with tarfile.open(out / "00003.tar") as archive:
        short = [(member.name, archive.extractfile(member).read()) for member in archive][:8]
    (out / "00003.tar").write_bytes(tar(short))
    (out / "00004.tar").write_bytes((out / "00004.tar").read_bytes()[:20000])
    before = data_files(out)
    job = ["coyo", "--input", source, "--output", out, *MODELS]
    job += ["--set", "encoders.f16.resolution=32", "--set", "encoders.f8.resolution=32"]

    cli("run", *job, code=2)
    adoption = cli("verify", *job, "--adopt", code=1).out
    assert "Adopted 2 tars" in adoption and "00003.tar is short: it has 2 of its input's 4" in adoption
    assert [(r["adopted"], r["written"], len(r["skipped"])) for r in receipts(out)] == [(True, 4, 1), (True, 4, 0)]
    assert "00003.tar" in cli("run", *job, code=2).err and data_files(out) == before
    cli("verify", out, "--repair", code=1)
    assert "Encoded 4 shards" in cli("run", *job).out
    assert "24 samples written, 1 skipped" in cli("verify", out, "--deep").out
    assert all(data_files(out)[name] == before[name] for name in ("00000.tar", "00001.tar"))
    cli("report", out)


def test_tars_of_another_resolution_are_not_adopted(source, out):
    plain.encode_shards([source / "00000.tar"], out, plain.real_models(GOLDEN_MODELS, "cpu"), 4, resolution=32)
    assert "makes [256]" in cli("verify", "coyo", "--input", source, "--output", out, *MODELS, "--adopt", code=2).err


_TEXT_ONLY = """
import numpy, shardencode

class Letters(shardencode.Encoder):
    outputs = ("count",)

    def prepare(self, sample):
        if sample.text == "rejected":
            raise shardencode.BadSample("not wanted")
        return numpy.array(len(sample.text))

    def encode(self, batch):
        return batch
"""


def test_adoption_asks_a_users_own_encoder_which_samples_may_be_absent(tmp_path, out):
    def write_input(*captions):
        for shard, texts in enumerate(captions):
            write_tar(tmp_path / f"in/{shard}.tar", [(f"{at}.txt", text) for at, text in enumerate(texts)])

    Path("letters.py").write_text(_TEXT_ONLY)
    arguments = probe("in", out, encoders__probe__type="letters.py:Letters")
    write_input([b"a"], [b"a"])
    cli("run", *arguments)
    shutil.rmtree(out / "_shardencode")
    write_input([b"a", b"rejected"], [b"a", b"lost"])
    adoption = cli("verify", *arguments, "--adopt", code=1).out
    assert "Adopted 1 tar" in adoption and "1.tar is short: it has 1 of its input's 2" in adoption
