"""The keys that shape a caption, choose it, and choose what is kept of its states."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from support import models
from support.commands import cli, sets
from support.data import write_pictures
from support.encoding import IN_PROCESS, TEXTS, close, encoded, job, refusal

import shardencode

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ CONTENT }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{% if enable_thinking is false %}[no thought]{% endif %}"
)
COMMON = {"type": "text", "model": "model"}


def language_model(template=None):
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**models.TEXT, num_key_value_heads=2, head_dim=8))
    models.save(model.requires_grad_(False), "model")
    return model, models.byte_tokenizer("model", chat_template=template)


def test_a_chat_template_and_several_layers_give_flux_2s_states(tmp_path):
    model, tokenizer = language_model(TEMPLATE.replace("CONTENT", "m.content"))
    tokenizer.backend_tokenizer.post_processor = None  # Qwen's adds no start token, so the pipeline does not forbid it.
    theirs = diffusers.Flux2KleinPipeline._get_qwen3_prompt_embeds(
        model, tokenizer, TEXTS, max_sequence_length=128, hidden_states_layers=(1, 2)
    )
    keys = {"layer": [1, 2], "final_norm": False, "max_length": 128, "chat_template__enable_thinking": False}
    close(encoded(tmp_path, ["states"], **keys, **COMMON)["states"], theirs)


def test_a_processors_template_gets_a_list_of_parts(tmp_path):
    _, tokenizer = language_model()
    template = TEMPLATE.replace("CONTENT", "m.content[0].text")
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": template}))
    keys = {"chat_template__system": "Draw.", "chat_template__add_generation_prompt": False, "suffix": "!"}
    encoded(tmp_path, ["ids"], trim=True, **keys, **COMMON)
    ids = next(iter(shardencode.Dataset("out")))["ids"].tolist()
    assert ids == tokenizer.encode(f"[system]Draw.[user]{TEXTS[0]}!")


@pytest.mark.parametrize(
    ("template", "keys", "words"),
    [
        (None, {"chat_template": True}, "has no chat template"),
        ("{{ strftime_now('%d %b %Y') }}{{ messages }}", {"chat_template": True}, "writes today's date"),
        ("{{ raise_exception('no system') }}", {"chat_template": True}, "does not work: no system"),
        (None, {"layer": [1, 9]}, "layer has 9, and the model has 3 layers"),
        (None, {"layer": []}, "Name at least one layer"),
        (None, {"drop_prefix": True, "drop_tokens": 2}, "cannot go with"),
        (None, {"trim": True, "all_captions": True}, "Set trim = false"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, template, keys, words):
    language_model(template)
    assert words in refusal(tmp_path, ["states"], **keys, **COMMON)


@pytest.mark.parametrize("trim", [False, True])
def test_dropped_tokens_do_not_count_towards_the_length(tmp_path, trim):
    model, tokenizer = language_model()
    keys = {"prefix": "say: ", "drop_tokens": 6, "max_length": 40, "trim": trim, "batch_size": 2}
    ours = encoded(tmp_path, ["states", "length"], **keys, **COMMON)
    assert ours["length"].tolist() == [min(len(text), 40) for text in TEXTS] and ours["states"].shape[1] == 40
    for states, text in zip(ours["states"], TEXTS, strict=True):
        theirs = model.model(torch.tensor([tokenizer.encode(f"say: {text}")])).last_hidden_state[0, 6:46]
        close(states[: len(theirs)], theirs)


CAPTIONS_JOB = """
[input]
type = "folder"
[encoders]
lines = { type = "text", model = "model", max_length = 8, all_captions = true, batch_size = 2 }
listed = { type = "text", model = "model", max_length = 8, all_captions = true, caption = "json.all" }
second = { type = "text", model = "model", max_length = 8, caption = "json.all.1" }
[output.fields]
lines = "lines.pooled"
count = "lines.count"
listed = "listed.states"
second = "second.pooled"
"""


def test_encoders_choose_their_captions_and_share_one_model(tmp_path, monkeypatch):
    model, tokenizer = language_model()
    captions = {"a": ["one", "two", "three"], "b": ["four", "five"], "c": list("uvwxyz"), "many": ["a"] * 101}
    write_pictures(tmp_path / "in", [f"{name}.png" for name in captions])
    for name, own in captions.items():
        Path(f"in/{name}.txt").write_text("\r\n\r\n".join(own[1:]) + "\n")
        Path(f"in/{name}.json").write_text(json.dumps({"all": own}))
    Path("job.toml").write_text(CAPTIONS_JOB)
    loads, load = [], transformers.AutoModel.from_pretrained
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    result = cli("run", "job.toml", "--input", "in", "--output", "out", "--device", "cpu")
    assert len(loads) == 1 and "too many captions" in result.out

    def states(text):
        return model.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]

    dataset = shardencode.Dataset("out")
    for sample, own in zip(dataset, list(captions.values())[:3], strict=True):
        close(sample["lines"], torch.stack([states(text)[-1] for text in own[1:]]))
        close(sample["second"], states(own[1])[-1])
        assert sample["count"] == len(own) - 1 and sample["listed"].shape == (len(own), 8, 32)
        for rows, text in zip(sample["listed"], own, strict=True):
            close(rows[: len(text) + 1], states(text))
    close(dataset.empty_prompt["lines"], states(""))


@pytest.mark.parametrize(("output", "is_warned"), [("pooled", True), ("projected", False)])
def test_clips_vectors_from_different_spaces_get_a_warning(tmp_path, output, is_warned):
    models.clip(tmp_path / "model")
    image = sets(encoders__i__type="image", encoders__i__model="model", output__fields__i="i.pooled")
    log = cli("run", *job(tmp_path, [output], **COMMON), *image, *IN_PROCESS).err
    assert ("i.pooled and e.pooled are in different spaces" in log) == is_warned


@pytest.mark.parametrize(("family", "is_advised"), [("clip", False), ("t5", True)])
def test_trimming_is_advised_only_where_the_padding_is_masked(tmp_path, family, is_advised):
    getattr(models, family)(tmp_path / "model")
    price = cli("run", *job(tmp_path, ["states"], **COMMON), "--skip-upload", *IN_PROCESS).out
    assert "e.dtype=float16" in price and ("e.trim=true" in price) == is_advised


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    models.clip(tmp_path / "model")
    Path("model/tokenizer.json").unlink()
    assert "has no vocabulary" in refusal(tmp_path, ["states"], **COMMON)

    transformers.CLIPTokenizer().save_pretrained("model")
    assert "has no vocabulary" in refusal(tmp_path, ["states"], **COMMON)


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    models.t5(tmp_path / "model")
    (tokenizer := transformers.ByT5Tokenizer()).save_pretrained("bytes")
    ids = encoded(tmp_path, ["ids"], tokenizer="bytes", max_length=8, **COMMON)["ids"]
    assert ids.tolist() == tokenizer(TEXTS, max_length=8, truncation=True).input_ids
