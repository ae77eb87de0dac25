import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import cli, sets
from support.data import GOLDEN_MODELS, ROOT, probe, write_tar
from support.hub import skip_if_withheld
from support.outputs import data_bytes, numbered_job, values, without_index

from shardencode import Dataset, Loader, sinks
from shardencode.media import q8


def as_the_docs_read_it(stored):
    (lines,) = re.findall(r"```py\n(n = .*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    exec(lines, names := {"stored": stored})
    assert len(lines.splitlines()) == 3
    return names["values"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(shape=st.lists(st.integers(0, 70), min_size=1, max_size=3), size=st.sampled_from([0, 1e-7, 1e-3, 1, 1e6]))
def test_each_value_is_within_half_a_step_of_its_own_block(shape, size):
    floats = (np.random.default_rng(0).uniform(-1, 1, shape) ** 7 * size).astype(np.float32)
    read = q8.unpacked(stored := q8.packed(floats))
    assert stored.dtype == np.int8 and read.dtype == np.float32 and read.shape == floats.shape
    for start in range(0, shape[-1], 32):
        block = np.s_[..., start : start + 32]
        assert (abs(read - floats)[block] <= abs(floats[block]).max(-1, keepdims=True) / 253 + 6e-8).all()
    assert not shape[-1] or np.array_equal(as_the_docs_read_it(stored), read)


@pytest.mark.parametrize("sink", sinks.TYPES)
def test_every_sink_holds_it_and_every_reader_gives_floats(tmp_path, sink):
    width, expected = 20_010, np.stack([values(number, 20_010) for number in range(5)])
    cli("run", *numbered_job(tmp_path, sink, [3, 2], width), *sets(encoders__e__dtype="q8"))
    assert sink == "csv" or data_bytes(tmp_path / "out") < 0.36 * expected.nbytes
    cli("verify", "out", "--deep")
    cli("export", "out", "arrays")
    (batch,) = loader = Loader("out", 5)
    assert loader.fields["v"] == {"kind": "array", "dtype": "float32", "shape": [width], "q8": True}
    scanned = torch.stack([sample["v"] for sample in Dataset(without_index("out"))])
    for read in (batch["v"][np.argsort(batch["n"])].numpy(), scanned.numpy(), np.load("arrays/v.npy")):
        assert read.dtype == np.float32 and 0 < abs(read - expected).max() < 1 / 253
    if sink == "npy":
        assert np.array_equal(as_the_docs_read_it(np.load("out/00000.v.npy")), read[:3])


def test_the_dry_run_gives_the_size_and_the_error_and_trimmed_states_are_padded(source):
    encoder = f'{{type = "text", model = "{GOLDEN_MODELS["clip"]}", trim = true}}'
    Path("job.toml").write_text(f'encoders.e = {encoder}\noutput.fields = {{s = "e.states", n = "e.length"}}')
    job = ["run", "job.toml", "--input", source / "00000.tar", *sets(run__workers=0)]
    cli(*job, "--output", "exact")
    cli(*job, "--output", "out", *sets(encoders__e__dtype="q8"))
    exact, read = (next(iter(Loader(name, 5, caption_dropout=0.4))) for name in ("exact", "out"))
    assert read["n"].dtype == torch.int64 and read["s.mask"].equal(exact["s.mask"])
    torch.testing.assert_close(read["s"], exact["s"], atol=0.02, rtol=0)
    exact, read = (torch.cat([sample["s"] for sample in Dataset(name)]) for name in ("exact", "out"))
    error = ((read - exact).norm(dim=1) / exact.norm(dim=1)).mean()
    said = cli(*job, "--output", "dry", "--skip-upload", *sets(encoders__e__dtype="q8")).out
    assert f"s, as q8 with a measured error of {error:.2%}" in said


def test_what_q8_cannot_hold_is_refused(source, out, monkeypatch):
    monkeypatch.setenv("PROBE_SCALE", "1e7")
    assert "does not fit q8" in cli("run", *probe(source, out, encoders__probe__dtype="q8", run__workers=0), code=1).err
    Path("job.toml").write_text(f'encoders.e = {{type = "vq", model = "{GOLDEN_MODELS["f8"]}", dtype = "q8"}}')
    more = sets(run__workers=0, encoders__e__resolution=16)
    assert "q8 is for floats" in cli("run", "job.toml", "--input", source, "--output", "codes", *more, code=1).err


@pytest.mark.hub
@pytest.mark.may_be_withheld
def test_a_language_models_inner_layers_keep_their_values_beside_outliers(tmp_path):
    import transformers

    name, layers = "HuggingFaceTB/SmolLM2-135M-Instruct", [3, 12, 20, 28]
    skip_if_withheld(name, "config.json", "model.safetensors")
    captions = [
        "A tabby cat asleep on a sunny windowsill.",
        "An astronaut in an orange suit, beside a flag and a model.",
    ]
    write_tar(tmp_path / "in/0.tar", [(f"{n}.txt", caption.encode()) for n, caption in enumerate(captions)])
    keys = f'model = "{name}", layer = {layers}, final_norm = false, trim = true, max_length = 32, dtype = "q8"'
    Path("job.toml").write_text(f'encoders.e = {{type = "text", {keys}}}\noutput.fields.s = "e.states"')
    cli("run", "job.toml", "--input", "in", "--output", "out", *sets(run__workers=0))
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer, errors = transformers.AutoTokenizer.from_pretrained(name), []
    for sample, caption in zip(Dataset("out"), captions, strict=True):
        states = model(**tokenizer(caption, return_tensors="pt"), output_hidden_states=True).hidden_states
        exact = torch.stack([states[layer][0] for layer in layers], 1)
        assert exact.max() > 10_000
        errors.append((sample["s"].view(exact.shape) - exact).norm(dim=2) / exact.norm(dim=2))
    print("by layer:", torch.cat(errors).mean(0), "the worst token:", torch.cat(errors).max())
    assert torch.cat(errors).max() < 0.015
