"""Small models of many architectures. Each gives its own library's values, or is refused in one line."""

import json

import pytest
import torch
import transformers
from support import models
from support.commands import sets
from support.encoding import NAMES, TEXTS, close, encoded, images, refusal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_gradients")]

TEXT = models.TOWER | {"vocab_size": 260, "pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
BOTH = {"vocab_size": 260, "pad_token_id": 256, "decoder_start_token_id": 258, "d_model": 32}
BART = BOTH | {"encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
T5 = BOTH | {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
VISION = models.TOWER | {"image_size": 32, "patch_size": 16}
GEMMA_3 = {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4}
# By model type: its config, and how it is pooled. All are saved without a head, as embedding models are.
TEXT_MODELS = {
    "bert": (TEXT, "mean"),
    "roberta": (TEXT, "mean"),
    "distilbert": (TEXT | {"hidden_dim": 32}, "mean"),
    "deberta-v2": (TEXT, "mean"),
    "mpnet": (TEXT, "mean"),
    "modernbert": (TEXT | {"cls_token_id": 257, "sep_token_id": 258}, "mean"),
    "bart": (BART, "mean"),
    "mbart": (BART, "mean"),
    "t5": (T5, "mean"),
    "umt5": (T5, "mean"),
    "gpt2": (TEXT, "last"),
    "opt": (TEXT | {"ffn_dim": 32}, "last"),
    "bloom": (TEXT, "last"),
    "llama": (DECODER, "last"),
    "mistral": (DECODER, "last"),
    "qwen3": (DECODER, "last"),
    "phi3": (DECODER, "last"),
    "gemma3_text": (DECODER, "last"),
    "gemma3": (GEMMA_3, "last"),
    "llava": ({"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION}, "last"),
    "mamba": (TEXT, "last"),
}


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def build(kind, config, auto=transformers.AutoModel):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config))
    models.save(model, "model")
    return model, models.byte_tokenizer("model", is_bracketed=True)


def alone(model, tokenizer, **settings):
    """The library's output for each caption by itself, without padding."""
    return [model(input_ids=torch.tensor([tokenizer.encode(text)]), **settings) for text in TEXTS]


def pooled(outputs, how):
    states = [output.last_hidden_state[0] for output in outputs]
    return torch.stack([{"mean": each.mean(0), "last": each[-1], "first": each[0]}[how] for each in states])


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_text_model_gives_its_librarys_states(tmp_path, kind):
    config, how = TEXT_MODELS[kind]
    model, tokenizer = build(kind, config)
    outputs = alone(model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer)
    ours = encoded(tmp_path, ["states", "pooled", "length"], type="text", model="model", max_length=100)
    for states, length, output in zip(ours["states"], ours["length"], outputs, strict=True):
        close(states[:length], output.last_hidden_state[0])
    close(ours["pooled"], pooled(outputs, how))


def test_a_decoder_that_was_made_to_see_both_ways_is_mean_pooled(tmp_path):
    model, tokenizer = build("gemma3_text", DECODER | {"use_bidirectional_attention": True})
    close(encoded(tmp_path, ["pooled"], type="text", model="model")["pooled"], pooled(alone(model, tokenizer), "mean"))


def test_only_a_table_of_positions_limits_the_length(tmp_path):
    common = {"type": "text", "model": "model", "max_length": 20}
    build("gpt2", TEXT | {"n_positions": 16}, transformers.AutoModelForCausalLM)
    assert "over the model's 16 positions" in refusal(tmp_path, ["states"], **common)
    build("qwen3", DECODER | {"max_position_embeddings": 16})
    assert encoded(tmp_path, ["states"], **common)["states"].shape == (6, 20, 32)


def test_a_pooling_that_the_library_does_not_state_must_be_chosen(tmp_path):
    model, tokenizer = build("splinter", TEXT)
    common = {"type": "text", "model": "model", "max_length": 100}
    assert 'Set encoders.e.pooling to "mean", "first" or "last"' in refusal(tmp_path, ["pooled"], **common)
    close(encoded(tmp_path, ["pooled"], pooling="first", **common)["pooled"], pooled(alone(model, tokenizer), "first"))


def test_an_inner_layer_goes_through_a_final_norm_of_any_name(tmp_path):
    model, tokenizer = build("mamba", TEXT)
    ours = encoded(tmp_path, ["states"], type="text", model="model", layer=1, max_length=8)["states"]
    ids = tokenizer(TEXTS, max_length=8, truncation=True, return_tensors="pt").input_ids
    close(ours, model.norm_f(model(ids, output_hidden_states=True).hidden_states[1]))


@pytest.mark.parametrize("kind", ["siglip", "siglip2"])
def test_siglip_2_gets_lower_case(tmp_path, kind):
    model, _ = build(kind, {"text_config": TEXT, "vision_config": VISION})
    tokenizer = transformers.AutoTokenizer.from_pretrained("model", padding_side="right")

    def theirs(texts):
        tokens = tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
        return model.get_text_features(tokens.input_ids).pooler_output

    common = {"type": "text", "model": "model"}
    upper = [text.upper() for text in TEXTS]
    (tmp_path / "upper.json").write_text(json.dumps(dict(zip(NAMES, upper, strict=True))))
    more = sets(input__captions="upper.json")
    close(encoded(tmp_path, ["pooled"], *more, **common)["pooled"], theirs([text.lower() for text in TEXTS]))
    if kind == "siglip2":  # NaFlex has a tokenizer class of its own, which does that. The others have Gemma's.
        return
    close(encoded(tmp_path, ["pooled"], *more, lowercase=False, **common)["pooled"], theirs(upper))


@pytest.mark.parametrize(
    ("kind", "config", "encoder", "words"),
    [
        ("siglip2", {"text_config": TEXT, "vision_config": VISION}, "image", "SigLIP 2 NaFlex"),
        ("convnext", {"hidden_sizes": [8] * 4, "depths": [1] * 4}, "image", "is a convnext model"),
        ("beit", VISION, "image", "is a beit model"),
        ("vit", VISION, "text", "is a vit model, whose text states are not known"),
        ("chinese_clip", {"text_config": TEXT, "vision_config": VISION}, "text", "is a chinese_clip model"),
        ("whisper", BART, "text", "is a whisper model"),
        ("bert", TEXT, "sentence", 'Use type = "text"'),
        ("bert", TEXT, "vae", "has no diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused(tmp_path, kind, config, encoder, words):
    build(kind, config)
    assert words in refusal(tmp_path, ["mean" if encoder == "vae" else "pooled"], type=encoder, model="model")


SWIN = ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4})
TIMM_MODELS = [
    (*SWIN, "norm"),
    ("convnext_atto", {"dims": [8] * 4, "depths": [1] * 4}, "head.norm"),
    ("deit_tiny_distilled_patch16_224", {"embed_dim": 24, "depth": 1}, "norm"),
    ("eva02_tiny_patch14_224", {"embed_dim": 24, "depth": 1}, "fc_norm"),
]


def timm_features(model):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack(list(map(transform, images()))))
    return model.forward_head(features, pre_logits=True)


@pytest.mark.parametrize(("name", "config", "norm"), TIMM_MODELS)
def test_a_timm_model_gives_its_features_with_and_without_the_final_norm(tmp_path, name, config, norm):
    model = models.timm_model(tmp_path / "model", name, **config)
    close(encoded(tmp_path, ["pooled"], type="timm", model="model")["pooled"], timm_features(model))
    model.set_submodule(norm, torch.nn.Identity())
    close(encoded(tmp_path, ["pooled"], type="timm", model="model", final_norm=False)["pooled"], timm_features(model))


def test_open_clips_tokens_start_with_the_class_token(tmp_path):
    import open_clip

    visual = models.open_clip_model(tmp_path / "model", {"layers": 2, "width": 64, "patch_size": 32}).visual
    pixels = torch.stack(list(map(open_clip.image_transform(224, is_train=False), images())))
    how = {"indices": 1, "normalize_intermediates": True, "output_fmt": "NLC", "output_extra_tokens": True}
    theirs = visual.forward_intermediates(pixels, **how)
    (first,), (patches,) = theirs["image_intermediates_prefix"], theirs["image_intermediates"]
    ours = encoded(tmp_path, ["tokens", "grid"], type="open_clip", model="model")
    close(ours["tokens"], torch.cat([first, patches], 1))
    close(ours["grid"].flatten(1, 2), patches)


def test_a_model_that_pads_its_images_needs_a_fit(tmp_path):
    models.open_clip_model(tmp_path / "model", {"layers": 1, "width": 64, "patch_size": 32})
    config = tmp_path / "model/open_clip_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"preprocess_cfg": {"resize_mode": "longest"}}))
    assert 'Set encoders.e.fit to "crop" or "squash"' in refusal(tmp_path, ["pooled"], type="open_clip", model="model")
    assert encoded(tmp_path, ["pooled"], type="open_clip", model="model", fit="crop")["pooled"].shape == (6, 16)
