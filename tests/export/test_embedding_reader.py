"""The two layouts that docs/datasets.md gives for embedding-reader, which autofaiss reads through."""

import re
from pathlib import Path

import numpy as np
import pytest
from embedding_reader import EmbeddingReader
from support import models
from support.commands import cli
from support.data import ROOT

import shardencode


@pytest.mark.parametrize("form", ["npy", "parquet"])
@pytest.mark.slow
def test_embedding_reader_gets_every_vector_in_order(tmp_path, source, out, form):
    page = (ROOT / "docs/datasets.md").read_text()
    output = re.search(rf'```toml\n(\[output\]\ntype = "{form}"\n.*?)```', page, re.DOTALL)[1]
    Path("job.toml").write_text(
        f'[encoders.clip]\ntype = "image"\nmodel = "{models.clip(tmp_path / "clip")}"\n{output}'
    )
    (source / "00001.tar").write_bytes(bytes(10240))  # A shard without samples.
    cli("run", "job.toml", "--input", source, "--output", out, "--set", "run.workers=0")
    call = re.search(rf'EmbeddingReader\("encoded.*file_format="{form}".*\)', page)[0]
    reader = eval(call.replace("encoded", str(out)), {"EmbeddingReader": EmbeddingReader})
    vectors, tables = zip(*reader(batch_size=4, show_progress=False), strict=True)
    samples = list(shardencode.Dataset(out))
    assert len(samples) == 10
    np.testing.assert_array_equal(np.concatenate(vectors), [np.asarray(sample["embedding"]) for sample in samples])
    if form == "parquet":
        rows = [row for table in tables for row in zip(table["key"], table["caption"], strict=True)]
        assert rows == [(f"{n:06d}", f"caption {n}") for n in (*range(5), *range(10, 15))]
