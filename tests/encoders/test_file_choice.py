"""Which files a model is loaded from, and that its hash covers them."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models
from support.commands import cli
from support.downloads import download_from
from support.encoding import close, encoded, job, refusal
from support.servers import Handler, http_server

from shardencode.encoders.file_choice import TOKENIZER_FILES, ModelRequest
from shardencode.encoders.model_files import fetch

pytestmark = pytest.mark.slow

COMMON = {"type": "text", "model": "model", "max_length": 8}
PART = "model.safetensors-00001-of-00001.safetensors"


@pytest.fixture
def states(tmp_path):
    models.llama(tmp_path / "model")
    return encoded(tmp_path, ["states"], **COMMON)["states"]


def write_index(name, part, tensors):
    Path("model", name).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, part)}))


def test_the_hash_covers_the_files_that_the_index_names(tmp_path, states):
    tensors = load_file(Path("model/model.safetensors").rename(f"model/{PART}"))
    write_index("model.safetensors.index.json", PART, tensors)
    assert encoded(tmp_path, ["states"], **COMMON)["states"].equal(states)
    assert "Nothing to encode" in cli("run", *job(tmp_path, ["states"], **COMMON)).out
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, f"model/{PART}")
    assert "was encoded with encoders.e.model" in cli("run", *job(tmp_path, ["states"], **COMMON), code=2).err
    Path("model", PART).unlink()
    assert f"lacks {PART}" in refusal(tmp_path, ["states"], **COMMON)


def test_parts_that_no_index_names_are_left_alone(tmp_path, states):
    """As OpenCLIP bigG has them."""
    tensors = load_file(Path("model/model.safetensors").rename("model/pytorch_model-00001-of-00001.safetensors"))
    torch.save(tensors, "model/pytorch_model-00001-of-00001.bin")
    write_index("pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin", tensors)
    assert encoded(tmp_path, ["states"], **COMMON)["states"].equal(states)


@pytest.mark.parametrize("largest", ["1GB", "50KB"])
def test_a_folder_may_have_only_the_fp16_variant(tmp_path, states, largest):
    transformers.AutoModel.from_pretrained("model").half().save_pretrained(
        "model", variant="fp16", max_shard_size=largest
    )
    Path("model/model.safetensors").unlink(missing_ok=True)
    close(encoded(tmp_path, ["states"], **COMMON)["states"], states, 0.01)


def test_from_the_hub_only_what_is_needed_is_fetched(tmp_path, monkeypatch):
    parts = {"encoder/a.safetensors": "1", "encoder/b.safetensors": "2", "encoder/config.json": "{}"}
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    needed = parts | {"encoder/model.safetensors.index.json": json.dumps(index), "encoder/spm.model": "3"}
    needed["model_index.json"] = "{}"
    published = needed | {"encoder/model.fp16.safetensors": "4", "encoder/chat_template.jinja": "5", "other.bin": "6"}

    class Hub(Handler):
        def serve(self):
            about = {"id": "me/model", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in published]}
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            data = (published[name] if name else json.dumps(about)).encode()
            self.answer(200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": about["sha"]})

    def fetched(**keys):
        arguments = job(tmp_path, ["states"], type="text", model="me/model", subfolder="encoder", **keys)
        cli("prepare", *arguments[:5], *arguments[7:])
        (snapshot,) = tmp_path.glob("hf/*/snapshots/*")
        return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*")}

    with http_server(Hub) as url:
        download_from(url, monkeypatch)
        assert fetched() == set(needed)
        assert fetched(output="chat", chat_template=True) == {*needed, "encoder/chat_template.jinja"}


def test_every_vocabulary_file_is_taken():
    Path("tokenizer").mkdir()
    for name in ("tokenizer_config.json", "spm.model", "bpe.codes", "README.md"):
        Path("tokenizer", name).write_text("{}")
    files = fetch(ModelRequest("tokenizer", None, None, TOKENIZER_FILES), "key", None)
    assert files.names == ("tokenizer_config.json", "spm.model", "bpe.codes")


def test_a_file_in_the_shared_blobs_of_the_hubs_cache_is_not_read():
    """The blob is not what its model's own entry says, so reading it would give another hash."""
    content = b"the published weights"
    own = Path("models--me--model/blobs", hashlib.sha256(content).hexdigest())
    shared, snapshot = Path("blobs/ab", "ab" * 32), Path("models--me--model/snapshots/commit")
    for folder in (own.parent, shared.parent, snapshot, Path("copy")):
        folder.mkdir(parents=True)
    shared.write_bytes(b"unread")
    own.symlink_to(Path("../..", shared))
    (snapshot / "model.safetensors").symlink_to(Path("../../blobs", own.name))
    Path("copy/model.safetensors").write_bytes(content)
    (snapshot / "config.json").write_text("{}")
    shutil.copy(snapshot / "config.json", "copy")
    cached, copied = (
        fetch(ModelRequest(str(folder), None, None, ("config.json",), ("model",)), "key", None)
        for folder in (snapshot, "copy")
    )
    assert cached.sha256 == copied.sha256
