"""sentence-transformers checkpoints, as `type = "sentence"` and as `type = "text"`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import models
from support.commands import cli
from support.encoding import TEXTS, close, encoded, job, refusal

pytestmark = pytest.mark.slow


def checkpoint(pooling, *more, **settings):
    torch.manual_seed(0)
    models.save(transformers.BertModel(transformers.BertConfig(**models.TEXT)), "bert")
    models.byte_tokenizer("bert", is_bracketed=True)
    steps = [modules.Transformer("bert", max_seq_length=24), modules.Pooling(32, pooling), *more]
    model = SentenceTransformer(modules=steps, device="cpu", **settings)
    model.save("model", create_model_card=False)
    return model


def theirs(model, **settings):
    return model.encode(TEXTS, convert_to_tensor=True, **settings)


def test_a_sentence_encoder_runs_every_module(tmp_path):
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    model, common = checkpoint("max", modules.Dense(32, 8), **prompts), {"type": "sentence", "model": "model"}
    assert 'Set encoders.e.type = "sentence"' in refusal(tmp_path, ["pooled"], type="text", model="model")
    close(encoded(tmp_path, ["pooled"], **common)["pooled"], theirs(model))
    keys = {"prefix": "d: ", "normalize": True, "all_captions": True, "max_length": 9, **common}
    model.max_seq_length = 9
    close(encoded(tmp_path, ["pooled"], **keys)["pooled"][:, 0], theirs(model, prompt="d: ", normalize_embeddings=True))

    weights = load_file("model/2_Dense/model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, "model/2_Dense/model.safetensors")
    assert "was encoded with encoders.e.model" in cli("run", *job(tmp_path, ["pooled"], **keys), code=2).err


@pytest.mark.parametrize("pooling", ["cls", "mean", "lasttoken"])
def test_a_text_encoder_follows_the_checkpoints_pooling(tmp_path, pooling):
    model = checkpoint(pooling, modules.Normalize())
    close(encoded(tmp_path, ["pooled"], type="text", model="model")["pooled"], theirs(model))


def test_nothing_is_made_up_and_no_code_is_run(tmp_path):
    checkpoint("mean")
    weights = load_file("model/model.safetensors")
    del weights["embeddings.LayerNorm.bias"]
    save_file(weights, "model/model.safetensors")
    assert "lacks the tensors embeddings.LayerNorm.bias" in refusal(
        tmp_path, ["pooled"], type="sentence", model="model"
    )
    Path("model/modules.json").write_text(json.dumps([{"path": "", "type": "custom.Module"}]))
    assert "needs the code of custom.Module" in refusal(tmp_path, ["pooled"], type="sentence", model="model")


@pytest.mark.hub
@pytest.mark.parametrize("kind", ["sentence", "text"])
def test_a_real_checkpoint_gives_its_librarys_vectors(tmp_path, kind):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    close(
        encoded(tmp_path, ["pooled"], type=kind, model=name)["pooled"], theirs(SentenceTransformer(name, device="cpu"))
    )
