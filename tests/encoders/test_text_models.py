import shutil

import pytest
import torch
import transformers
from support import models
from support.commands import cli
from support.encoding import TEXTS, close, encoded, job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["clip", "siglip", "t5", "gemma"])
def test_text_states_are_the_librarys_whatever_the_batch(tmp_path, family):
    folder = getattr(models, family)(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXTS, padding="max_length", max_length=40, truncation=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    model = {"clip": lambda: model.text_model, "siglip": lambda: model.text_model, "t5": model.get_encoder}.get(
        family, lambda: model
    )()
    mask = tokens.attention_mask
    theirs = model(
        tokens.input_ids, attention_mask=mask if family in ("t5", "gemma") else None, output_hidden_states=True
    )
    states, common = theirs.last_hidden_state, {"type": "text", "model": folder, "max_length": 40}

    ours = encoded(tmp_path, ["states", "pooled", "mask", "ids"], "--batch-size", 4, **common)
    close(ours["states"], states)
    assert ours["mask"].equal(mask) and ours["ids"].equal(tokens.input_ids)
    pooled = {
        "t5": (states * mask[..., None]).sum(1) / mask.sum(1)[:, None],
        "gemma": states[range(6), mask.sum(1) - 1],
    }
    close(ours["pooled"], pooled.get(family, theirs.get("pooler_output")))

    trimmed = encoded(tmp_path, ["states"], trim=True, **common)
    assert trimmed["states.mask"].equal(mask.bool())
    close(trimmed["states"], states * mask[..., None])

    norm = model.norm if family == "gemma" else model.final_layer_norm
    close(encoded(tmp_path, ["states"], layer=-2, **common)["states"], norm(theirs.hidden_states[-2]))
    raw = encoded(tmp_path, ["states"], final_norm=False, **common)["states"]
    close(norm(raw).detach(), states)
    assert not raw.allclose(states, atol=0.01)


@pytest.mark.parametrize("family", ["clip", "qwen_vl"])
def test_in_bf16_states_are_as_close_to_fp32_as_the_librarys(tmp_path, family):
    torch.manual_seed(0)
    is_clip = family == "clip"
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**models.TEXT)) if is_clip else models.qwen_vl()
    keys = {
        "type": "text",
        "model": models.text_model(tmp_path / "model", model),
        "max_length": 12,
        "precision": "bf16",
    }
    ours = encoded(tmp_path, ["states", "ids"], **keys)
    loaded = (transformers.AutoModel.from_pretrained("model", dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, theirs = (each(ours["ids"]).last_hidden_state for each in loaded)
    assert 0 < (ours["states"] - exact).norm() <= 1.25 * (theirs - exact).norm()


def test_the_final_norm_is_not_the_embeddings_norm(tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=514, hidden_size=32, n_head=4)).eval()
    common = {"type": "text", "model": models.text_model(tmp_path / "model", model), "max_length": 40}
    raw = encoded(tmp_path, ["states", "ids", "mask"], final_norm=False, **common)
    theirs = model.transformer(raw["ids"], attention_mask=raw["mask"]).last_hidden_state
    close(model.transformer.ln_f(raw["states"]).detach(), theirs)


@pytest.mark.parametrize(("tokenizer_limit", "length"), [(40, 40), (8192, 512)])
def test_an_unset_max_length_keeps_its_meaning(tmp_path, tokenizer_limit, length):
    model = models.t5(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model, model_max_length=tokenizer_limit).save_pretrained(model)
    assert encoded(tmp_path, ["states"], type="text", model=model)["states"].shape[1] == length


def test_a_tokenizer_may_come_from_another_place(tmp_path):
    folder = models.clip(tmp_path / "model")
    together = encoded(tmp_path, ["projected"], type="text", model=folder)["projected"]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    close(together, transformers.CLIPModel.from_pretrained(folder).get_text_features(**tokens).pooler_output)
    (tmp_path / "apart").mkdir()
    for path in folder.glob("tokenizer*"):
        shutil.move(path, "apart")
    assert "has no tokenizer.json" in cli("run", *job(tmp_path, ["projected"], type="text", model=folder), code=2).err
    assert encoded(tmp_path, ["projected"], type="text", model=folder, tokenizer="apart")["projected"].equal(together)


@pytest.mark.hub
def test_a_real_language_model_gives_each_caption_its_own_states(tmp_path):
    name, prefix = "HuggingFaceTB/SmolLM2-135M-Instruct", "Describe this picture in detail: "
    ours = encoded(tmp_path, ["states"], type="text", model=name, prefix=prefix, drop_prefix=True, max_length=24)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name, dtype="float32"),
    )
    length = len(tokenizer.encode(prefix)) + 22
    for states, caption in zip(ours["states"], TEXTS, strict=True):
        tokens = tokenizer(
            prefix + caption, max_length=length, padding="max_length", padding_side="right", return_tensors="pt"
        )
        close(states, model(**tokens).last_hidden_state[0, [0, *range(-23, 0)]], 2e-3)
