import pytest
from support.commands import cli
from support.data import probe


@pytest.mark.parametrize("name", ["started/00001", "commits/00001.1"])
def test_a_damaged_mark_or_commit_does_not_block_its_shard(source, out, name):
    cli("run", *probe(source, out, "--start-shard", 0))
    (out / "_shardencode/started").mkdir()
    (out / f"_shardencode/{name}.json").write_text("{")
    assert "Encoded 2 shards" in cli("run", *probe(source, out)).out
