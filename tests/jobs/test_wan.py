"""The jobs `wan` and `diffusers` on video, with small random models of the real classes."""

import shutil
import signal
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from support import pipelines
from support.cases import picture
from support.commands import cli, finish, sets, start, status, until
from support.comparing import CPU, close
from support.data import data_files
from support.videos import video, video_vae

from shardencode import Dataset, Loader
from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.errors import UsageError
from shardencode.ledger.plan import Range
from shardencode.planning.setup import set_up_dry_run

pytestmark = pytest.mark.slow

HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
SMALL = [*CPU, *sets(encoders__vae__resolution=32, run__threads=1)]


def write_pipeline(family):
    parts = {"vae": video_vae(family), "tokenizer": pipelines.tokenizer(), "text_encoder": pipelines.t5()}
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    if family == "Wan":
        parts["text_encoder"] = transformers.UMT5EncoderModel(
            transformers.UMT5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        )
        parts["transformer"] = diffusers.WanTransformer3DModel(**HEADS, text_dim=16, ffn_dim=16)
    elif family == "LTXVideo":
        sizes = {"cross_attention_dim": 32, "caption_channels": 16}
        parts["transformer"] = diffusers.LTXVideoTransformer3DModel(4, 4, **HEADS, **sizes)
    elif family == "CogVideoX":
        sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "sample_width": 8, "sample_height": 8}
        parts["transformer"] = diffusers.CogVideoXTransformer3DModel(**HEADS, **sizes)
        parts["scheduler"] = diffusers.CogVideoXDDIMScheduler()
    else:
        sizes = {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": [4, 6, 6], "num_single_layers": 1}
        parts["transformer"] = diffusers.HunyuanVideoTransformer3DModel(4, 4, **HEADS, **sizes)
        text = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        parts["text_encoder"] = transformers.LlamaModel(transformers.LlamaConfig(**text, num_hidden_layers=3))
        parts["text_encoder_2"] = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text, num_hidden_layers=1))
        parts["tokenizer_2"] = pipelines.tokenizer()
    pipeline = getattr(diffusers, f"{family.replace('LTXVideo', 'LTX')}Pipeline")(**parts)
    pipeline.text_encoder.eval()
    pipeline.save_pretrained("model")
    return pipeline


def write_clips(seconds):
    Path("clips").mkdir()
    for name, length in seconds.items():
        if length:
            shutil.copy(video("a.mp4", length), f"clips/{name}.mp4")
        else:
            picture(len(name), (64, 48)).save(f"clips/{name}.png")
        Path(f"clips/{name}.txt").write_text(f"a red {name}")


def test_wan_survives_a_kill_and_feeds_a_training_step():
    pipeline = write_pipeline("Wan")
    write_clips({"cat": 2, "day": 0, "dog": 2, "door": 1, "mat": 0, "night": 2})
    job = ["wan", "--input", "clips", "--model", "model", *SMALL, *sets(input__shard_size=1, run__workers=1)]
    assert "5 samples written, 0 skipped, 1 filtered" in cli("run", *job, "--output", "whole").out

    usual = set_up_dry_run(job_of(parse(["run", *job[:5], "--output", "usual"])), Range())
    assert (480, 832) in usual.encoders["vae"].pixels.buckets and usual.job.source.lengths[0] == 81

    job += ["--output", "out"]
    process = start("run", *job, *sets(run__open_writers=1))
    until(lambda: list(Path("out").glob("_shardencode/receipts/*")), pause=0.001)
    process.kill()
    assert finish(process) == -signal.SIGKILL and status("out")["shards"]["done"] < 6
    for rank in range(2):
        cli("run", *job, "--rank", f"{rank}/2")
    assert data_files(Path("out")) == data_files(Path("whole"))
    assert "5 samples written" in cli("verify", "out", "--deep").out

    batches = {tuple(b["vae.latents"].shape): b for b in Loader("out", 2, latents="sample", num_workers=0)}
    assert sorted(shape[:3] for shape in batches) == [(2, 16, 1), (2, 16, 5)]
    batch, transformer = batches[max(batches)], pipeline.transformer.train()
    texts = batch["prompt.prompt_embeds"]
    close(texts, pipeline.encode_prompt(batch["txt"], max_sequence_length=512)[0].detach())
    latents, optimiser = batch["vae.latents"], torch.optim.AdamW(transformer.parameters(), 1e-3)
    noise, losses = torch.randn_like(latents), []
    for _ in range(2):
        flow = transformer((latents + noise) / 2, torch.full((2,), 500), texts).sample
        losses.append((flow - (noise - latents)).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    ("family", "fps", "frames"), [("LTXVideo", 25, 49), ("CogVideoX", 8, 17), ("HunyuanVideo", 24, 49)]
)
def test_diffusers_takes_video_pipelines(family, fps, frames):
    vae = write_pipeline(family).vae
    write_clips({"cat": 2.2, "day": 0})
    cli("run", "diffusers", "--input", "clips", "--model", "model", "--output", "out", *SMALL, *sets(run__workers=0))
    dataset, factor = Dataset("out"), vae.temporal_compression_ratio if family == "LTXVideo" else 4
    means = {sample["__key__"]: sample["vae.mean"] for sample in dataset}
    assert dataset.recipe["input.fps"] == fps
    assert {key: mean.shape[1] for key, mean in means.items()} == {"cat.mp4": (frames - 1) // factor + 1, "day.png": 1}
    for batch in Loader("out", 1, latents="mean", num_workers=0):
        mean = means[batch["__key__"][0]][None]
        if family == "LTXVideo":
            theirs = diffusers.LTXPipeline._normalize_latents(mean, vae.latents_mean, vae.latents_std)
        close(batch["vae.latents"], theirs if family == "LTXVideo" else mean * vae.config.scaling_factor)
        assert batch["prompt.prompt_embeds"].shape[::2] == (1, 16)


def test_clips_of_two_rates_are_not_mixed():
    write_pipeline("Wan")
    write_clips({"a.mp4": 1})
    for fps in (8, 16):
        keys = sets(input__fps=fps, input__frames=[5], run__workers=0)
        cli("run", "wan", "--model", "model", "--input", "clips", "--output", f"at{fps}", *SMALL, *keys)
    with pytest.raises(UsageError, match=r"has input\.fps = 8"):
        Loader(["at8", "at16"], 1)
