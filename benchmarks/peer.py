"""CLIP image features from tars on the CPU, beside clip-retrieval at its best settings"""

import functools
import itertools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from benchmarks import inputs
from benchmarks.harness import alternate, compare, our_rate

_RENAMED = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn.out_proj": "self_attn.out_proj"}
_RENAMED |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}


def write_model(folder: Path, layers: int) -> None:
    """The same random weights for open_clip, which the peer uses, and for transformers."""
    import open_clip
    import transformers

    torch.manual_seed(0)
    config = open_clip.get_model_config("ViT-B-32-quickgelu")
    config["vision_cfg"]["layers"], config["text_cfg"]["layers"] = layers, 1
    width = config["vision_cfg"]["width"] = 768 if layers > 1 else 128
    theirs = open_clip.CLIP(**config)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    ours = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(num_hidden_layers=layers, **sizes))
    tower, visual = ours.vision_model, theirs.visual
    tower.embeddings.class_embedding = visual.class_embedding
    tower.embeddings.position_embedding.weight = visual.positional_embedding
    tower.embeddings.patch_embedding, tower.pre_layrnorm, tower.post_layernorm = (
        visual.conv1,
        visual.ln_pre,
        visual.ln_post,
    )
    ours.visual_projection.weight.data = visual.proj.data.T.contiguous()
    for layer, block in zip(tower.encoder.layers, visual.transformer.resblocks, strict=True):
        for old, new in _RENAMED.items():
            layer.set_submodule(new, block.get_submodule(old))
        for at, name in enumerate("qkv"):
            projection = layer.get_submodule(f"self_attn.{name}_proj")
            projection.weight.data = block.attn.in_proj_weight.data.chunk(3)[at].clone()
            projection.bias.data = block.attn.in_proj_bias.data.chunk(3)[at].clone()
    transformers.logging.disable_progress_bar()
    ours.save_pretrained(folder)
    (folder / f"layers-{layers}.json").write_text(json.dumps(config))
    torch.save(theirs.state_dict(), folder / "peer.pt")


def contest(folder: Path, peer: subprocess.Popen[str], layers: int, each: int, least: float) -> bool:
    write_model(folder / "model", layers)
    inputs.write_shards(folder / "in", 2, each)
    (folder / "job.toml").write_text(
        f"[encoders.clip]\ntype = 'image'\nmodel = '{folder}/model'\nnormalize = true\ndtype = 'float16'\n"
        "[output]\ntype = 'npy'\n[run]\ndevice = 'cpu'\n"
    )

    def their_rate(workers: int, threads: int, batch: int) -> float:
        print(json.dumps([str(folder), layers, workers, threads, batch]), file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    cores = os.cpu_count() or 1
    grid = itertools.product((0, 2), sorted({1, cores}), (16, 64))
    best = max((choice for choice in grid if choice[:2] != (0, 1)), key=lambda choice: their_rate(*choice))
    print(
        f"  {layers} layers; the peer's best: {best[0]} workers, {best[1]} threads, batch {best[2]}; ours: the defaults"
    )
    ours = functools.partial(our_rate, [folder / "job.toml", "--input", folder / "in", "--output", folder / "ours"])
    ours()
    mine, theirs = np.load(folder / "ours/00000.clip.pooled.npy"), np.load(next(folder.glob("theirs/img_emb/*.npy")))
    # The peer's workers take turns, so each of our rows is matched with the nearest of theirs.
    error = max(abs(theirs.astype(float) - row).max(1).min() for row in mine[:24])
    print(f"  values within {error:.1e}, where two photographs differ by {abs(mine[0] - mine[1]).max():.1e}")
    assert error < 2e-3
    return compare("image features", *alternate(ours, lambda: their_rate(*best)), least=least)


def run(folder: Path) -> bool:
    python = os.environ.get("PEER_PYTHON")
    if not python:
        print("  not measured: set PEER_PYTHON to the Python of a venv with clip-retrieval; see docs/performance.md")
        return True
    command, settings = (
        [python, "-P", Path(__file__).with_name("peer_driver.py")],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=settings) as peer:
        # Long enough that starting the peer's workers and filling its first batch hardly count.
        return contest(folder / "whole", peer, 12, 320, least=1) & contest(folder / "thin", peer, 1, 2560, least=1.4)
