from support.cases import tar
from support.commands import cli
from support.data import members, probe, read_tar, receipts

GOOD = [member for number in range(4) for member in members(f"s{number}", number)]


def encoded(tmp_path, archive, code=0, name="00000.tar", **settings):
    """Each key's colour, and the receipt or the log."""
    (tmp_path / "in").mkdir(exist_ok=True)
    (tmp_path / "in" / name).write_bytes(archive if isinstance(archive, bytes) else tar(archive))
    result = cli("run", *probe(tmp_path / "in", tmp_path / "out", **settings), code=code)
    if code:
        return None, result.err
    samples = read_tar(tmp_path / "out/00000.tar")
    return {key: sample["probe.colour.npy"].tolist() for key, sample in samples.items()}, receipts(tmp_path / "out")[0]
