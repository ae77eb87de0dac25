from pathlib import Path

import pytest
import torch
import transformers
from support import models
from support.commands import cli, sets
from support.data import probe

from shardencode import Dataset
from shardencode.errors import Error

pytestmark = pytest.mark.slow

JOB = """
[encoders.e]
type = "text"
model = "model"
max_length = 12
prefix = "a: "
[output.fields]
states = "e.states"
mask = "e.mask"
txt = "input.text"
[run]
workers = 0
"""


@pytest.mark.parametrize("trim", [False, True])
def test_it_is_stored_once_and_is_the_models_own(tmp_path, source, trim):
    model = models.t5(tmp_path / "model")
    Path("job.toml").write_text(JOB)
    job = ["run", "job.toml", "--input", source, "--output", "out", *sets(encoders__e__trim=trim)]
    cli(*job, "--end-shard", 0)
    stored = Path("out/_shardencode/empty_prompt.safetensors")
    written = stored.stat().st_mtime_ns
    cli(*job)
    padding = {} if trim else {"padding": "max_length", "max_length": 12}
    tokens = transformers.AutoTokenizer.from_pretrained(model)(["a: "], return_tensors="pt", **padding)
    states = transformers.T5EncoderModel.from_pretrained(model).requires_grad_(False)(**tokens).last_hidden_state
    torch.testing.assert_close(Dataset("out").empty_prompt, {"states": states[0], "mask": tokens.attention_mask[0]})
    assert list(Dataset("out", fields=["txt", "mask"]).empty_prompt) == ["mask"]
    assert stored.stat().st_mtime_ns == written

    data = stored.read_bytes()
    for damaged in (b"junk", data[:-1] + bytes([data[-1] ^ 1])):
        stored.write_bytes(damaged)
        with pytest.raises(Error, match="is damaged"):
            _ = Dataset("out").empty_prompt


def test_an_output_without_one_says_so(source):
    cli("run", *probe(source, "out", run__workers=0))
    with pytest.raises(Error, match="holds no empty prompt"):
        _ = Dataset("out").empty_prompt
