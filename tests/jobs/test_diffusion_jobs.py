"""The jobs for diffusion models, against diffusers' pipelines with small random models of the real classes."""

import inspect
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.cases import picture
from support.commands import cli, sets
from support.comparing import CPU, close
from support.encoding import encoded

from shardencode import Dataset
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.demo.untrained import write_clip_tokenizer
from shardencode.ledger.plan import Range
from shardencode.planning.setup import set_up_dry_run

pytestmark = pytest.mark.slow

CAPTIONS = ["a red door", "", " A CAT On A Mat", "night and day," * 90]
# Each picture's width and height, and those of its bucket. None needs a crop.
SIZES = [((64, 64), (32, 32)), ((128, 32), (64, 16)), ((56, 72), (28, 36)), ((50, 50), (32, 32))]
FIELDS = {
    "sdxl": ("text_states", "text_states_2", "pooled"),
    "flux": ("text_states", "pooled"),
    "sd3": ("text_states", "text_states_2", "text_states_3", "pooled", "pooled_2"),
    "sana": ("text_states", "text_mask"),
    "qwen_image": ("text_states",),
}


def clip(model_class):
    return model_class(transformers.CLIPTextConfig(**models.TEXT, projection_dim=24))


def t5():
    config = transformers.T5Config(vocab_size=514, d_model=64, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return transformers.T5EncoderModel(config)


def build(job):
    """The pipeline, saved in diffusers' layout without the model that would be trained."""
    torch.manual_seed(0)
    letters, bracketed = write_clip_tokenizer(Path("scratch")), models.byte_tokenizer("scratch", is_bracketed=True)
    parts = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "transformer": None}
    if job == "flux":
        parts |= {"vae": models.random_vae("AutoencoderKL", use_quant_conv=False, use_post_quant_conv=False)}
        parts |= {"text_encoder": clip(transformers.CLIPTextModel), "tokenizer": letters}
        pipeline = diffusers.FluxPipeline(**parts, text_encoder_2=t5(), tokenizer_2=bracketed)
    elif job == "sd3":
        parts |= {"vae": models.random_vae("AutoencoderKL"), "tokenizer": letters, "tokenizer_2": letters}
        parts |= {name: clip(transformers.CLIPTextModelWithProjection) for name in ("text_encoder", "text_encoder_2")}
        pipeline = diffusers.StableDiffusion3Pipeline(**parts, text_encoder_3=t5(), tokenizer_3=bracketed)
    elif job == "sana":
        config = transformers.Gemma2Config(**models.TEXT, num_key_value_heads=2, head_dim=8, initializer_range=0.1)
        parts |= {"vae": models.random_vae("AutoencoderDC"), "text_encoder": transformers.Gemma2Model(config)}
        parts["text_encoder"].set_attn_implementation("eager")
        pipeline = diffusers.SanaPipeline(**parts, tokenizer=models.byte_tokenizer("scratch", padding_side="left"))
    else:
        parts |= {"vae": models.random_vae("AutoencoderKLQwenImage"), "text_encoder": models.qwen_vl()}
        pipeline = diffusers.QwenImagePipeline(**parts, tokenizer=models.byte_tokenizer("scratch"))
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.save_pretrained("model")
    return pipeline


def theirs(job, pipeline, caption, is_negative=False):
    """What the pipeline gives its model for one caption."""
    if job == "sana":
        instruction = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        given = pipeline.encode_prompt(caption, device="cpu", complex_human_instruction=instruction)
        given = given[2:] if is_negative else given[:2]
    elif job in ("qwen_image", "flux"):  # Their negative branch is a second call, with the negative prompt.
        length = inspect.signature(pipeline.__call__).parameters["max_sequence_length"].default
        given = pipeline.encode_prompt(caption, device="cpu", max_sequence_length=length)[: len(FIELDS[job])]
    else:
        others = (None, None) if job == "sd3" else ()
        given = pipeline.encode_prompt(caption, *others, device="cpu")[is_negative::2]
    return [tensor[0] for tensor in given]


def ours(job, sample):
    """Joined as docs/models.md says."""
    values = [sample[f"{name}.npy"] for name in FIELDS[job]]
    if job == "sd3":
        return [torch.cat([torch.cat(values[:2], -1), values[2]]), torch.cat(values[3:])]
    return [torch.cat(values[:2], -1), values[2]] if job == "sdxl" else values


@pytest.mark.parametrize("job", FIELDS)
@torch.no_grad()
def test_a_job_stores_what_its_pipeline_computes(job):
    pipeline = models.sdxl(Path("model")) if job == "sdxl" else build(job)
    Path("in").mkdir()
    for number, (caption, (size, _)) in enumerate(zip(CAPTIONS, SIZES, strict=True)):
        picture(number, size).convert("RGB").save(f"in/{number}.png")
        Path(f"in/{number}.txt").write_text(caption)
    more = ["--model", "model", *sets(run__workers=0)]
    more += sets(encoders__vae__fit="bucket") if job == "sdxl" else []
    cli("run", job, "--input", "in", "--output", "out", "--resolution", 32, *more, *CPU)

    dataset = Dataset("out")
    for sample, caption, (size, bucket) in zip(dataset, CAPTIONS, SIZES, strict=True):
        for stored, expected in zip(ours(job, sample), theirs(job, pipeline, caption), strict=True):
            assert stored.shape == expected.shape
            close(stored, expected)
        assert sample["original_size.npy"].tolist() == [size[1], size[0]] and sample["txt"] == caption
        image = Image.open(f"in/{sample['__key__']}").resize(bucket, Image.Resampling.LANCZOS)
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        latents = pipeline.vae.encode(pixels[:, :, None] if job == "qwen_image" else pixels)[0]
        close(sample["latent_mean.npy"], (latents if job == "sana" else latents.mean)[0])
        if job != "sana":
            close(sample["latent_std.npy"], latents.std[0])
    negative = theirs(job, pipeline, "" if job in ("qwen_image", "flux") else "a caption", is_negative=True)
    for stored, expected in zip(ours(job, dataset.empty_prompt), negative, strict=True):
        close(stored, expected)
    for key in pipeline.vae.config.keys() & {"scaling_factor", "shift_factor", "latents_mean", "latents_std"}:
        assert dataset.encoders["vae"].get(key) == pipeline.vae.config[key]

    built = job_of(parse(["run", job, "--input", "in", "--model", "model", "--resolution", "32", "--skip-upload"]))
    texts = [facts for name, facts in set_up_dry_run(built, Range()).encoders.items() if name != "vae"]
    assert {facts.gpu_precision for facts in texts} == {"tf32" if job == "sdxl" else "bf16"}


@pytest.mark.parametrize("forces_zeros", [True, False])
@torch.no_grad()
def test_any_job_on_an_sdxl_model_follows_what_its_pipeline_says_of_the_empty_prompt(tmp_path, forces_zeros):
    pipeline = models.sdxl(Path("model"))
    pipeline.register_to_config(force_zeros_for_empty_prompt=forces_zeros)
    pipeline.save_config("model")
    keys = {"subfolder": "text_encoder_2", "empty_prompt_fallback": "encoded" if forces_zeros else "zeros"}
    encoded(tmp_path, ["projected"], type="text", model="model", **keys)
    expected = theirs("sdxl", pipeline, "a caption", is_negative=True)[1]
    close(Dataset("out").empty_prompt["projected"], expected)
    assert expected.any() != forces_zeros
