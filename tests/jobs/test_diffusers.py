"""The job `diffusers`, against what the real denoisers of small pipelines are given when those are called."""

import functools
import inspect
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from support import pipelines
from support.cases import picture, saved
from support.commands import cli, sets
from support.comparing import CPU, close
from support.data import write_tar
from support.downloads import download_from
from support.hub import model_handler
from support.servers import http_server

from shardencode import Dataset, Loader
from shardencode.encoders.pipelines import survey

pytestmark = pytest.mark.slow

CAPTIONS = ["a red door", "", " A <b>CAT</b> On A Mat, " + "night and day," * 5, "night and day," * 150]
STATES = {"encoder_hidden_states": "prompt_embeds"}
POOLED = STATES | {"pooled_projections": "pooled_prompt_embeds"}
MASKED = STATES | {"encoder_attention_mask": "prompt_attention_mask"}
# From each denoiser's arguments to the names that its pipeline has for them.
ARGUMENTS = {
    "StableDiffusion": STATES,
    "StableDiffusionXL": STATES | {"text_embeds": "pooled_prompt_embeds"},
    "StableDiffusion3": POOLED,
    "Flux": POOLED | {"txt_ids": "text_ids"},
    "Flux2Klein": STATES | {"txt_ids": "text_ids"},
    "Sana": MASKED,
    "PixArtSigma": MASKED,
    "Lumina2": MASKED,
    "CogView4": STATES,
    "ZImage": {"cap_feats": "prompt_embeds"},
    "QwenImage": STATES,
    "QwenImageEdit": STATES,
    "HunyuanDiT": STATES
    | {"text_embedding_mask": "prompt_attention_mask", "text_embedding_mask_t5": "prompt_attention_mask_2"}
    | {"encoder_hidden_states_t5": "prompt_embeds_2"},
}
SETTINGS = {"Flux2Klein": {"text_encoder_out_layers": [1, 2, 3]}}


def write_pictures(captions=CAPTIONS, sources=False):
    Path("in").mkdir()
    Path("control").mkdir()
    for number, caption in enumerate(captions):
        picture(number, (32, 32)).save(f"in/{number}.png")
        Path(f"in/{number}.txt").write_text(caption)
        if sources:
            picture(number + 9, (32, 32)).save(f"control/{number}.png")


def run(model, *more, output="out", code=0, **keys):
    flags = ["--model", model, "--input", "in", "--output", output, *sets(run__workers=0, **keys), *CPU]
    return cli("run", "diffusers", *flags, *(more or ("--resolution", 32)), code=code)


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


def called(pipeline, caption, **settings):
    """Of the first step, the arguments of each call of the denoiser."""
    calls, denoiser, known = [], denoiser_of(pipeline), inspect.signature(pipeline.__call__).parameters
    bind = inspect.signature(type(denoiser).forward).bind
    hook = denoiser.register_forward_pre_hook(
        lambda m, a, k: calls.append(bind(m, *a, **k).arguments), with_kwargs=True
    )
    usual = {"true_cfg_scale": 2.0, "negative_prompt": ""} if "true_cfg_scale" in known else {}
    usual |= {"use_resolution_binning": False} if "use_resolution_binning" in known else {}
    pipeline(prompt=caption, height=32, width=32, num_inference_steps=1, output_type="latent", **usual | settings)
    hook.remove()
    return [{name: value for name, value in call.items() if name != "self"} for call in calls]


def branches(family, calls):
    """The positive one and the negative one, by output. Two in one batch have the negative first, but in Z-Image."""
    calls = [call | (call.get("added_cond_kwargs") or {}) for call in calls]
    places = [(0, 0), (1, 0)] if calls[1:] else [(0, 0), (0, 1)] if family == "ZImage" else [(0, 1), (0, 0)]
    for call, row in places:
        given = {name: calls[call][argument] for argument, name in ARGUMENTS[family].items()}
        own = {name: value if (family, name) == ("Flux", "text_ids") else value[row] for name, value in given.items()}
        is_cut = ARGUMENTS[family] is MASKED
        yield {name: value[own["prompt_attention_mask"].bool()] if is_cut else value for name, value in own.items()}


def assert_equal(sample, expected, start="prompt."):
    for name, value in expected.items():
        assert sample[start + name].shape == value.shape, name
        close(sample[start + name], value)


def training_latents(family, pipeline, image, monkeypatch):
    """What the image-to-image pipeline adds noise to or, where there is none, what the training script does."""
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    if hasattr(pipeline, "_encode_vae_image"):
        return pipeline._encode_vae_image(pixels[:, :, None] if "Qwen" in family else pixels, None)
    if not (img2img := getattr(diffusers, f"{family}Img2ImgPipeline", None)):
        config, encoded = pipeline.vae.config, pipeline.vae.encode(pixels)[0]
        shift = config.shift_factor if family == "Lumina2" else 0
        return ((encoded if family == "Sana" else encoded.mean) - shift) * config.scaling_factor
    clean = []
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, *_, **__: self.mean)
    for name in ("add_noise", "scale_noise"):
        monkeypatch.setattr(pipeline.scheduler, name, lambda latents, *_: clean.append(latents) or latents, False)
    called(img2img(**pipeline.components), "a cat", image=image, strength=1.0)
    return clean[0].transpose(1, 2) if family == "QwenImage" else clean[0]


@pytest.mark.parametrize("family", ARGUMENTS)
@torch.no_grad()
def test_a_cache_holds_what_the_denoiser_gets(family, monkeypatch):
    pipeline, is_edit = pipelines.loaded(family), family == "QwenImageEdit"
    write_pictures(captions := CAPTIONS[: 2 if is_edit else 4], is_edit)
    keys = {f"encoders__prompt__{key}": value for key, value in SETTINGS.get(family, {}).items()}
    keys |= {"input__folders__source": "control", "encoders__prompt__image": "source"} if is_edit else {}
    summary = run(pipelines.saved(family), **keys).out
    # The longest caption has over 512 tokens, and CogView4 takes 1,024.
    assert ("caption cut to the model's length" in summary) == (family not in ("CogView4", "QwenImageEdit"))

    dataset, batches = Dataset("out"), list(Loader("out", 4, latents="mean", drop_last=False))
    batch = next(batch for batch in batches if "0.png" in batch["__key__"])
    # CogView4's denoiser cannot be told of padding, and so its batches have one length.
    assert (
        (len(batches), "prompt.prompt_embeds.mask" in batch) == (3, False) if family == "CogView4" else not batches[1:]
    )
    dropped = {one["__key__"][0]: one for one in Loader("out", 1, caption_dropout=1)}
    stored = {name.removeprefix("prompt.").removeprefix("negative_") for name in dataset.fields if "prompt." in name}
    assert stored == set(ARGUMENTS[family].values())
    expected = training_latents(family, pipeline, Image.open("in/0.png"), monkeypatch)
    close(batch["vae.latents"][batch["__key__"].index("0.png")], expected[0])
    if is_edit:  # It would encode a million pixels.
        pipeline._encode_vae_image = lambda **_: torch.zeros(1, 4, 1, 128, 128)
    for number, (sample, caption) in enumerate(zip(dataset, captions, strict=True)):
        source = {"image": Image.open(f"control/{number}.png")} if is_edit else {}
        calls = called(pipeline, caption, **source, **SETTINGS.get(family, {}))
        positive, negative = branches(family, calls)
        assert_equal(sample, positive)
        assert_equal(*((sample, negative, "prompt.negative_") if is_edit else (dataset.empty_prompt, negative)))
        assert_equal({name: value[0] for name, value in dropped[sample["__key__"]].items()}, negative)
        if "prompt.prompt_embeds.mask" in batch and number == 0 and family != "ZImage":
            assert_padding_is_ignored(family, pipeline, calls[0], batch, batch["__key__"].index(sample["__key__"]))


def assert_padding_is_ignored(family, pipeline, call, batch, row):
    """With the Loader's padding and mask in place of the pipeline's, the denoiser predicts the same."""
    names = (
        ARGUMENTS[family]
        if ARGUMENTS[family] is MASKED
        else STATES | {"encoder_hidden_states_mask": "prompt_embeds.mask"}
    )
    count = len(call["hidden_states"])
    ours = {argument: torch.stack([batch[f"prompt.{name}"][row]] * count) for argument, name in names.items()}
    assert not batch["prompt.prompt_embeds.mask"][row].all() or family == "QwenImageEdit"
    close(denoiser_of(pipeline)(**call | ours)[0][-1], denoiser_of(pipeline)(**call)[0][-1])


@torch.no_grad()
def test_masked_rows_are_kept_if_the_denoiser_sees_them_all_the_same():
    write_pictures(["a cat"])
    run(pipelines.saved("Chroma"), encoders__prompt__max_sequence_length=32)
    pipeline, (batch,) = pipelines.loaded("Chroma"), Loader("out", 1)
    call = called(pipeline, "a cat", max_sequence_length=32)[0]
    mask = torch.cat([batch["prompt.prompt_attention_mask"], call["attention_mask"][:, 32:]], 1)
    ours = {"encoder_hidden_states": batch["prompt.prompt_embeds"], "txt_ids": batch["prompt.text_ids"][0]}
    close(pipeline.transformer(**call | ours | {"attention_mask": mask})[0], pipeline.transformer(**call)[0])


def copy_of(family, **index):
    shutil.copytree(pipelines.saved(family), "model")
    Path("model/model_index.json").write_text(
        json.dumps(json.loads(Path("model/model_index.json").read_text()) | index)
    )
    return Path("model")


def test_the_survey_calls_tested_what_is_tested_here():
    assert set(survey.TESTED) == {f"{family}Pipeline" for family in ARGUMENTS}


def test_buckets_have_the_models_own_resolution_and_its_denoisers_weights_are_not_needed():
    (copy_of("StableDiffusion") / "unet/diffusion_pytorch_model.safetensors").unlink()
    write_pictures(["a cat"])
    picture(1, (300, 100)).save("in/wide.png")
    Path("in/wide.txt").write_text("a dog")
    run("model", "--batch-size", 2)
    assert [tuple(sample["vae.mean"].shape) for sample in Dataset("out")] == [
        (4, 8, 8),
        (4, 5, 12),
    ]  # A UNet has no patches.


@torch.no_grad()
def test_values_keep_the_type_that_they_were_computed_in_where_a_file_can_hold_it():
    write_pictures(["a cat", "a dog"])
    keys = {"encoders__prompt__precision": "bf16", "run__batch_size": 1}
    run(pipelines.saved("ZImage"), **keys)
    run(pipelines.saved("ZImage"), output="table", output__type="parquet", **keys)
    pipeline = diffusers.ZImagePipeline.from_pretrained(pipelines.saved("ZImage"), torch_dtype=torch.bfloat16)
    (expected,), _ = pipeline.encode_prompt("a cat")
    for output, dtype in (("out", torch.bfloat16), ("table", torch.float32)):
        torch.testing.assert_close(next(iter(Dataset(output)))["prompt.prompt_embeds"], expected.to(dtype))


def test_a_text_encoder_runs_once_for_a_batch_and_the_negative_branch_once_for_all(monkeypatch):
    write_pictures(["a cat", "a red dog", "a door", "night and day"])
    sizes, forward = [], transformers.T5EncoderModel.forward

    @functools.wraps(forward)
    def counted(self, input_ids, **others):
        sizes.append(len(input_ids))
        return forward(self, input_ids, **others)

    monkeypatch.setattr(transformers.T5EncoderModel, "forward", counted)
    run(pipelines.saved("PixArtSigma"), run__batch_size=2)
    assert sizes == [1, 2, 2]


def test_an_upgrade_that_changes_the_text_is_noticed(monkeypatch):
    write_pictures(["a cat"])
    run(pipelines.saved("ZImage"))
    encode = diffusers.ZImagePipeline._encode_prompt
    monkeypatch.setattr(
        diffusers.ZImagePipeline,
        "_encode_prompt",
        lambda self, prompt, **more: encode(self, [p.lower() for p in prompt], **more),
    )
    assert "version of diffusers" in run(pipelines.saved("ZImage"), code=2).err


@torch.no_grad()
def test_a_vae_of_another_class_is_run_by_the_library_and_scaled_as_the_pipeline_does():
    folder = copy_of("StableDiffusion", vae=["diffusers", "AutoencoderTiny"])
    widths = {f"{half}coder_block_out_channels": [8] * 4 for half in ("en", "de")}
    (vae := diffusers.AutoencoderTiny(**widths, scaling_factor=3.0)).save_pretrained(folder / "vae")
    write_pictures(["a cat"])
    run(folder)
    pixels = torch.tensor(np.array(Image.open("in/0.png"))).permute(2, 0, 1)[None] / 127.5 - 1
    close(next(iter(Loader("out", 1, latents="sample")))["vae.latents"], 3 * vae.encode(pixels).latents)


@pytest.mark.parametrize(
    ("family", "index", "keys", "words"),
    [
        ("Flux", {"_class_name": ["my_code", "MyPipeline"]}, {}, "a checkpoint's code is not run"),
        ("Flux", {"text_encoder_2": ["my_code", "MyT5"]}, {}, "its text_encoder_2 is a my_code.MyT5"),
        ("Flux", {"transformer": [None, None]}, {}, "is a FluxPipeline, whose text cannot be established"),
        ("Flux", {}, {"max_sequence_lenght": 9}, "max_sequence_length"),
        ("Flux", {}, {"max_sequence_length": 9999}, "cannot be greater than 512"),
        ("Flux", {}, {"num_images_per_prompt": 2}, "cannot be set"),
        ("Flux2Klein", {}, {"image": "source", **SETTINGS["Flux2Klein"]}, "takes no picture"),
        ("QwenImageEdit", {}, {}, "also takes the source picture"),
    ],
)
def test_what_cannot_be_right_is_refused_before_anything_is_stored(family, index, keys, words):
    write_pictures(["a cat"])
    folder = copy_of(family, **index)
    (folder / "my_code.py").write_text("open('ran', 'w')")
    assert words in run(folder, code=2, **{f"encoders__prompt__{key}": value for key, value in keys.items()}).err
    assert not Path("out").exists() and not Path("ran").exists()


def test_the_job_asks_for_a_model():
    write_pictures(["a cat"])
    assert "needs --model" in cli("run", "diffusers", "--input", "in", "--output", "out", code=2).err


@torch.no_grad()
def test_a_source_picture_is_not_drawn_where_the_pipeline_takes_its_mode():
    write_pictures(["a cat"], sources=True)
    model, fields = pipelines.saved("Flux2Klein"), ["--set", 'output.fields."source.*"=source.*']
    source = {"type": "vae", "model": model, "subfolder": "vae", "image": "source", "same_view_as": "vae"}
    keys = {f"encoders__source__{key}": value for key, value in source.items()}
    keys |= {"input__folders__source": "control", "encoders__prompt__text_encoder_out_layers": [1, 2, 3]}
    run(model, *fields, "--resolution", 32, **keys)
    (drawn,), (mean,) = (Loader("out", 1, latents=how) for how in ("sample", "mean"))
    expected = training_latents("Flux2Klein", pipelines.loaded("Flux2Klein"), Image.open("control/0.png"), None)
    close(drawn["source.latents"], expected)
    assert not torch.allclose(drawn["vae.latents"], mean["vae.latents"], atol=0.1)


def test_only_the_weights_of_the_vae_and_the_text_side_come_from_the_hub(monkeypatch):
    write_pictures(["a cat"])
    with http_server(model_handler(pipelines.saved("Flux"))) as url:
        download_from(url, monkeypatch)
        run("owner/flux")
    weights = {path.parent.name for path in Path("hf").rglob("*.safetensors")}
    assert weights == {"vae", "text_encoder", "text_encoder_2"}
    run("owner/flux")  # As on a node without internet.


def test_from_tars_a_denoiser_without_padding_gets_whole_batches_of_dropped_captions():
    files = {"png": saved(picture(0, (32, 32))), "txt": b"night and day," * 9}
    write_tar(Path("in/0.tar"), [(f"{n}.{end}", data) for n in range(8) for end, data in files.items()])
    run(pipelines.saved("CogView4"), input__type="webdataset")
    loader = Loader("out", 2, latents="mean", caption_dropout=0.5, repeats="repeats")
    lengths = {batch["prompt.prompt_embeds"].shape[1] for _ in range(4) for batch in loader}
    assert lengths == {len(sample["prompt.prompt_embeds"]) for sample in (*Dataset("out"), Dataset("out").empty_prompt)}
    assert len(lengths) == 2
