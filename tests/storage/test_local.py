import subprocess

import pytest
from support.commands import cli
from support.data import data_files, probe
from support.faults import LARGE


def test_a_full_disk_stops_the_rank_and_leaves_no_part(source, out):
    out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", out], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        assert "the disk is full" in cli("run", *probe(source, out, run__open_writers=1, **LARGE), code=1).err
        assert list(data_files(out)) == ["00000.tar"] and not list(out.glob("_shardencode/partial/*"))
    finally:
        subprocess.run(["umount", "--lazy", out], check=True)
