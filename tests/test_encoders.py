import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.commands import cli, finish, sets, start
from support.data import GOLDEN, MODELS, PHOTOS, flat_png, receipts
from support.hub import expect_loopback, model_handler, skip_if_withheld
from support.servers import http_server

import shardencode
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.pipeline.events import Batch
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages.encoding import Encoding
from shardencode.pipeline.stages.preparing import Preparer, SameAs
from shardencode.planning.setup import set_up_dry_run
from shardencode.sample import Record

CAPTIONS = json.loads((PHOTOS / "captions.json").read_text())
NAMES = sorted(CAPTIONS)
TEXTS = [CAPTIONS[name] for name in NAMES]


def images():
    return [Image.open(PHOTOS / name).convert("RGB") for name in NAMES]


def job(tmp_path, outputs, output="out", **settings):
    fields = "".join(f'{name} = "e.{name}"\n' for name in outputs)
    (tmp_path / "job.toml").write_text(f'[input]\ntype = "folder"\n[output.fields]\n{fields}')
    more = sets(input__captions=PHOTOS / "captions.json", **{f"encoders__e__{k}": v for k, v in settings.items()})
    return ["job.toml", "--input", PHOTOS, "--output", output, "--device", "cpu", *more]


def encoded(tmp_path, outputs, *more, **settings):
    shutil.rmtree("out", ignore_errors=True)
    cli("run", *job(tmp_path, outputs, **settings), *more)
    dataset = shardencode.Dataset("out")
    return dataset.collate(list(dataset))


def close(ours, theirs, atol=1e-4):
    torch.testing.assert_close(ours, theirs.detach(), atol=atol, rtol=0)


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2", "vit"])
def test_image_features_are_the_librarys_whatever_the_batch(tmp_path, family):
    folder = getattr(models, family)(tmp_path / "model")
    ours = encoded(tmp_path, ["pooled", "grid", "tokens"], "--batch-size", 4, type="image", model=folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images(), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(folder)
    theirs = model.get_image_features(**pixels) if family in ("clip", "siglip") else model(**pixels)
    close(ours["pooled"], theirs.last_hidden_state[:, 0] if family == "vit" else theirs.pooler_output)
    close(ours["tokens"], theirs.last_hidden_state)
    close(ours["grid"].flatten(1, 2), theirs.last_hidden_state[:, family != "siglip" :])


def test_timm_and_open_clip_use_their_own_preprocessing(tmp_path):
    import open_clip
    import timm

    resnet = models.timm_model(tmp_path / "timm", "resnet10t")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    features = resnet.forward_features(torch.stack(list(map(transform, images()))))
    ours = encoded(tmp_path, ["pooled", "grid"], type="timm", model="timm")
    close(ours["pooled"], features.mean((2, 3)))
    close(ours["grid"], features.permute(0, 2, 3, 1))

    clip = models.open_clip_model(tmp_path / "vit", {"layers": 2, "width": 64, "patch_size": 32})
    pixels = torch.stack(list(map(open_clip.image_transform(224, is_train=False), images())))
    ours = encoded(tmp_path, ["pooled"], type="open_clip", model="vit", normalize=True)
    close(ours["pooled"], clip.encode_image(pixels, normalize=True))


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


def test_the_final_norm_is_not_the_embeddings_norm(tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=514, hidden_size=32, n_head=4)).eval()
    common = {"type": "text", "model": models.text_model(tmp_path / "model", model), "max_length": 40}
    raw = encoded(tmp_path, ["states", "ids", "mask"], final_norm=False, **common)
    theirs = model.transformer(raw["ids"], attention_mask=raw["mask"]).last_hidden_state
    close(model.transformer.ln_f(raw["states"]).detach(), theirs)


def test_the_models_own_value_is_the_same_recipe_set_or_not(tmp_path):
    common = {"type": "image", "model": models.clip(tmp_path / "model")}
    assert "under the model's patch" in cli("run", *job(tmp_path, ["pooled"], resolution=8, **common), code=2).err
    cli("run", *job(tmp_path, ["pooled"], **common))
    assert "Nothing to encode" in cli("run", *job(tmp_path, ["pooled"], resolution=64, fit="crop", **common)).out
    cli("run", *job(tmp_path, ["pooled"], "small", resolution=32, **common))
    log = cli("run", *job(tmp_path, ["pooled"], "small", **common), code=2).err
    assert "encoders.e.resolution = 32, and this run has 64" in log


@pytest.mark.parametrize(
    ("kind", "model", "output", "on_gpu"),
    [
        ("vq", lambda _: GOLDEN / "models/paella", "codes", "fp16"),
        ("text", models.t5, "states", "tf32"),
        ("text", models.gemma, "states", "fp16"),
        ("image", models.clip, "pooled", "fp16"),
        ("vae", models.vae, "mean", "tf32"),
    ],
)
def test_auto_precision_keeps_its_meaning(tmp_path, kind, model, output, on_gpu):
    """Recipes store "auto". A release that read it otherwise would mix precisions in a half-finished output."""
    arguments = job(tmp_path, [output], type=kind, model=model(tmp_path / "model"))
    built = job_of(parse(["run", *map(str, arguments), "--skip-upload"]))
    facts = set_up_dry_run(built, Range()).encoders["e"]
    assert [facts.precision_on(device) for device in ("cpu", "cuda")] == ["fp32", on_gpu]


@pytest.mark.parametrize(("tokenizer_limit", "length"), [(40, 40), (8192, 512)])
def test_an_unset_max_length_keeps_its_meaning(tmp_path, tokenizer_limit, length):
    model = models.t5(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model, model_max_length=tokenizer_limit).save_pretrained(model)
    assert encoded(tmp_path, ["states"], type="text", model=model)["states"].shape[1] == length


@pytest.mark.parametrize(("precision", "used"), [("auto", "fp32"), ("bf16", "bf16")])
def test_a_receipt_names_the_precision_used(tmp_path, precision, used):
    encoded(tmp_path, ["pooled"], type="image", model=models.clip(tmp_path / "model"), precision=precision)
    assert [receipt["precision"] for receipt in receipts(tmp_path / "out")] == [{"e": used}]


def test_a_model_of_another_kind_is_named_before_the_run(tmp_path):
    model = models.t5(tmp_path / "model")
    assert "is a t5 model" in cli("run", *job(tmp_path, ["pooled"], type="image", model=model), code=2).err
    config = models.vae(tmp_path / "vae") / "config.json"
    config.write_text(config.read_text().replace("AutoencoderKL", "VQModel"))
    assert "is a VQModel" in cli("run", *job(tmp_path, ["mean"], type="vae", model=config.parent), code=2).err


def test_a_resolution_that_a_vae_cannot_divide_is_refused(tmp_path):
    model = models.vae(tmp_path / "model")
    assert (
        "Use a multiple of 2."
        in cli("run", *job(tmp_path, ["mean"], type="vae", model=model, resolution=33), code=2).err
    )


def test_a_model_too_large_for_the_device_is_not_called_damaged(tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    arguments = job(tmp_path, ["states"], type="text", model=GOLDEN / "models/clip")
    monkeypatch.setattr(transformers.PreTrainedModel, "to", too_large)
    assert "the model of encoders.e does not fit on cpu" in cli("run", *arguments, code=1).err


@pytest.mark.parametrize("revision", [{}, {"revision": "v1"}])
def test_after_prepare_nothing_needs_the_hub(tmp_path, revision):
    arguments = job(tmp_path, ["pooled"], type="image", model="me/clip", **revision)
    with http_server(model_handler(models.clip(tmp_path / "published"))) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        without_device = [word for word in arguments if word not in ("--device", "cpu")]
        assert finish(start("prepare", *without_device, env=env, before=expect_loopback)) == 0
    for more in (["--skip-upload"], []):
        assert finish(start("run", *arguments, *more, env=env, before=expect_loopback)) == 0
    assert len(shardencode.Dataset("out")) == len(NAMES)


@pytest.mark.parametrize("status", [403, 404])
def test_a_refused_download_is_not_blamed_on_the_network(tmp_path, status):
    arguments = job(tmp_path, ["pooled"], type="image", model="me/clip")
    with http_server(model_handler(models.clip(tmp_path / "published"), status)) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        assert finish(start("run", *arguments, env=env, log="log", before=expect_loopback)) == 1
    log = (tmp_path / "log").read_text()
    assert f"the Hub answered {status}" in log and "HF_TOKEN" in log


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


def test_a_tensor_that_a_checkpoint_lacks_is_not_made_up(tmp_path):
    arguments = job(tmp_path, ["projected"], type="text", model=GOLDEN / "models/clip")
    assert "lacks the tensors text_projection.weight" in cli("run", *arguments, code=2).err


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_lower_precision_is_close_and_stored_as_float32(tmp_path, precision):
    common = {"type": "image", "model": models.clip(tmp_path / "model"), "normalize": True}
    full, low = (encoded(tmp_path, ["pooled"], precision=p, **common)["pooled"] for p in ("fp32", precision))
    close(low, full, 0.03)
    assert not low.equal(full)


def test_latents_that_overflow_are_not_stored_as_codes(tmp_path):
    model = shutil.copytree(GOLDEN / "models/vqgan", tmp_path / "model")
    weights = torch.load(model / "pytorch_model.bin")
    weights["quant_conv.bias"] += 1e6
    torch.save(weights, model / "pytorch_model.bin")
    arguments = job(tmp_path, ["codes"], type="vq", model=model, precision="fp16", resolution=16, dtype="int16")
    assert "e.codes is not finite" in cli("run", *arguments, code=1).err


def test_compiling_keeps_the_values_and_one_shape(tmp_path):
    common = {"type": "vq", "model": GOLDEN / "models/paella", "resolution": 32, "batch_size": 4}
    eager = encoded(tmp_path, ["codes"], **common)["codes"]
    torch._dynamo.utils.counters.clear()
    compiled = encoded(tmp_path, ["codes"], *sets(run__compile=True), **common)["codes"]
    assert (compiled == eager).float().mean() >= 0.99 and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(("kind", "extra"), [("timm", "timm"), ("open_clip", "open-clip"), ("vae", "diffusers")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, kind, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    arguments = job(tmp_path, ["mean" if kind == "vae" else "pooled"], type=kind, model="a/b")
    assert f"pip install '.[{extra}]'" in cli("prepare", *arguments[:5], *arguments[7:], code=2).err


class Meta(Device):
    """Tensors without data: a host tensor among them, or a wait for a value, raises."""

    def copy_out(self, tensors):
        assert all(tensor.is_meta for tensor in tensors.values())
        return tensors, float


def on_meta(arguments):
    built = job_of(parse(["run", *map(str, arguments), "--skip-upload"]))
    setup = set_up_dry_run(built, Range())
    encode = Encoding(setup, Meta(torch.device("meta")), lambda: None)
    samples, _ = Preparer(setup, encode.encoders)(
        [Record(str(n), {"png": flat_png(n), "txt": b"word " * n}) for n in range(3)]
    )
    inputs = {}
    for column, first in samples[0].inputs.items():
        values = [sample.inputs[column] for sample in samples]
        is_array = isinstance(first, np.ndarray)
        inputs[column] = (
            first if isinstance(first, SameAs) else torch.from_numpy(np.stack(values)) if is_array else values
        )
    (batch,) = encode(Batch(list("012"), [], 0, inputs))
    return inputs, {name: tuple(tensor.shape) for name, tensor in batch.outputs.items()}


@pytest.mark.parametrize("trim", [False, True])
def test_the_main_job_never_waits_for_the_device_and_resizes_once(trim):
    more = sets(encoders__f16__model=GOLDEN / "attention/vqgan", encoders__clip__trim=trim)
    inputs, shapes = on_meta(["coyo", "--input", GOLDEN / "input", *MODELS, *more])
    assert shapes == {"f16.codes": (3, 256), "f8.codes": (3, 1024), "clip.states": (3, 77, 32), "clip.length": (3,)}
    assert inputs["f8", None] == SameAs(("f16", None))


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2", "vit", "vae"])
def test_image_encoders_never_wait_for_the_device(tmp_path, family):
    if family == "vae":
        models.sdxl(tmp_path / "model")
        arguments = job(tmp_path, ["mean"], type="vae", model="model", subfolder="vae")
    else:
        arguments = job(tmp_path, ["grid"], type="image", model=getattr(models, family)(tmp_path / "model"))
    (shape,) = on_meta(arguments)[1].values()
    assert len(shape) == 4 and shape[0] == 3


@pytest.mark.parametrize("family", ["t5", "gemma", "llama"])
def test_text_encoders_with_a_mask_never_wait_for_the_device(tmp_path, family):
    model = getattr(models, family)(tmp_path / "model")
    assert on_meta(job(tmp_path, ["states"], type="text", model=model))[1]["e.states"] == (3, 77, 32)


SIGLIP = "google/siglip-base-patch16-224"


@pytest.mark.hub
def test_with_siglip_photographs_retrieve_their_captions(tmp_path, monkeypatch):
    pictures = encoded(tmp_path, ["pooled"], type="image", model=SIGLIP, normalize=True)["pooled"]
    texts = encoded(tmp_path, ["pooled"], type="text", model=SIGLIP, normalize=True)["pooled"]
    assert (pictures @ texts.T).argmax(1).tolist() == (pictures @ texts.T).argmax(0).tolist() == list(range(6))

    # A pinned model needs no Hub, and the same files in a folder are the same recipe.
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: pytest.fail("the Hub was asked"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    revision = json.loads((tmp_path / "out/_shardencode/manifest.json").read_text())["models"]["encoders.e.model"][
        "revision"
    ]
    folder = hf_hub_download(SIGLIP, "config.json", revision=revision).removesuffix("/config.json")
    for model in (SIGLIP, shutil.copytree(folder, tmp_path / "copy")):
        assert (
            "Nothing to encode" in cli("run", *job(tmp_path, ["pooled"], type="text", model=model, normalize=True)).out
        )


@pytest.mark.hub
@pytest.mark.may_be_withheld
def test_latents_decode_back_to_their_pictures(tmp_path):
    import diffusers
    from PIL import ImageOps

    name = "stabilityai/sd-vae-ft-mse"
    skip_if_withheld(name, "config.json", "diffusion_pytorch_model.safetensors")
    means = encoded(tmp_path, ["mean"], type="vae", model=name, resolution=96)["mean"]
    with torch.no_grad():
        decoded = diffusers.AutoencoderKL.from_pretrained(name).decode(means).sample.permute(0, 2, 3, 1) / 2 + 0.5
    originals = torch.tensor(np.stack([ImageOps.fit(image, (96, 96), Image.Resampling.LANCZOS) for image in images()]))
    errors = (decoded[:, None] - originals[None] / 255).abs().mean((2, 3, 4))
    assert errors.diagonal().max() < 0.07 and errors.argmin(1).tolist() == list(range(6))
    assert shardencode.Dataset("out").encoders["e"]["scaling_factor"] == 0.18215


@pytest.mark.hub
def test_a_real_language_model_gives_each_caption_its_own_states(tmp_path):
    name, prefix = "HuggingFaceTB/SmolLM2-135M-Instruct", "Describe this picture in detail: "
    ours = encoded(tmp_path, ["states"], type="text", model=name, prefix=prefix, drop_prefix=True, max_length=24)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name, dtype="float32"),
    )
    length = len(tokenizer.encode(prefix)) + 22
    for states, text in zip(ours["states"], TEXTS, strict=True):
        tokens = tokenizer(
            prefix + text, max_length=length, padding="max_length", padding_side="right", return_tensors="pt"
        )
        close(states, model(**tokens).last_hidden_state[0, [0, *range(-23, 0)]], 2e-3)
