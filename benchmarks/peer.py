"""CLIP image features from tars on the CPU, beside clip-retrieval, Ray Data and Daft at their best settings"""

import functools
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import inputs
from benchmarks.harness import alternate, compare, our_rate

_RENAMED = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn.out_proj": "self_attn.out_proj"}
_RENAMED |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}


def write_model(folder: Path, layers: int) -> None:
    """The same random weights for open_clip, which clip-retrieval uses, and for transformers."""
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


def clip_retrieval_rows(folder: Path) -> np.ndarray:
    return np.load(next(folder.glob("img_emb/*.npy")))


def parquet_rows(folder: Path) -> np.ndarray:
    import pyarrow.parquet as pq

    return np.stack(pq.read_table(folder)["features"].to_pylist())


class Peer(NamedTuple):
    """Another tool, which runs in a venv of its own."""

    name: str
    variable: str  # It holds that venv's Python.
    driver: list[str]  # The module that runs there, and its arguments.
    settings: list[tuple[int, int, int]]  # To try: processes beside the first, torch's threads, and the batch size.
    rows: Callable[[Path], np.ndarray]  # The features in its output.
    contests: dict[int, float]  # By the model's layers, the least ratio.


_CORES = os.cpu_count() or 1
_SAMPLES = {12: 320, 1: 1280}  # Of a shard, by layers. So many that filling the first batch hardly counts.
_LOADERS = [(workers, threads, batch) for workers, threads in ((0, _CORES), (2, 1), (2, _CORES)) for batch in (16, 64)]
_TASKS = [(_CORES, 1, 16), (_CORES, 1, 0), (_CORES, 1, 64)]
PEERS = (
    Peer("clip-retrieval", "PEER_PYTHON", ["peer_clip_retrieval"], _LOADERS, clip_retrieval_rows, {12: 1, 1: 1.4}),
    Peer("Ray Data", "RAY_PYTHON", ["peer_tables", "ray"], _TASKS, parquet_rows, {1: 1}),
    Peer("Daft", "DAFT_PYTHON", ["peer_tables", "daft"], [(0, 1, 16), (0, 1, 64), _TASKS[0]], parquet_rows, {1: 1}),
)


def contest(folder: Path, peer: Peer, driver: subprocess.Popen[str], layers: int) -> bool:
    if not folder.exists():
        write_model(folder / "model", layers)
        inputs.write_shards(folder / "in", 2, _SAMPLES[layers])
        (folder / "job.toml").write_text(
            f"[encoders.clip]\ntype = 'image'\nmodel = '{folder}/model'\nnormalize = true\ndtype = 'float16'\n"
            "[output]\ntype = 'npy'\n[run]\ndevice = 'cpu'\n"
        )

    def their_rate(setting: tuple[int, int, int]) -> float:
        shutil.rmtree(folder / "theirs", ignore_errors=True)
        print(json.dumps([str(folder), layers, *setting]), file=driver.stdin, flush=True)
        return float(driver.stdout.readline())

    their_rate(peer.settings[0])  # Its processes start and load at different times, which flatters a first run.
    tried = {setting: round(their_rate(setting)) for setting in peer.settings}
    print(f"  {peer.name}, {layers} layers; its rates by processes, threads and batch: {tried}; ours has the defaults")
    ours = functools.partial(our_rate, [folder / "job.toml", "--input", folder / "in", "--output", folder / "ours"])
    rates = alternate(ours, functools.partial(their_rate, max(tried, key=tried.__getitem__)))
    mine, theirs = np.load(folder / "ours/00000.clip.pooled.npy"), peer.rows(folder / "theirs")
    # The peer's rows come in any order, so each of ours is matched with the nearest of theirs.
    error = max(abs(theirs.astype(float) - row).max(1).min() for row in mine[:24])
    print(f"  values within {error:.1e}, where two photographs differ by {abs(mine[0] - mine[1]).max():.1e}")
    assert error < 2e-3 and len(theirs) == 2 * len(mine)
    return compare("image features", *rates, least=peer.contests[layers])


def run(folder: Path) -> bool:
    holds, settings = [], os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    for peer in PEERS:
        if not (python := os.environ.get(peer.variable)):
            print(f"  {peer.name} is not measured: set {peer.variable} to its venv's Python; see docs/performance.md")
            continue
        command = [python, "-P", "-m", f"benchmarks.{peer.driver[0]}", *peer.driver[1:]]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=settings
        ) as driver:
            holds += [contest(folder / str(layers), peer, driver, layers) for layers in peer.contests]
    return all(holds)
