from support.commands import cli
from support.data import probe


def test_a_damaged_commit_does_not_block_its_shard(source, out):
    cli("run", *probe(source, out, "--start-shard", 0))
    (out / "_shardencode/commits/00001.1.json").write_text("{")
    assert "Encoded 2 shards" in cli("run", *probe(source, out)).out
