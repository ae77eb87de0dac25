"""Checkpoints with seeded random weights, in the published file formats."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from shardencode.networks.paella import Paella
from shardencode.networks.plain import Plain
from shardencode.networks.vqgan import Vqgan

_SMALL_VQGAN = {"hidden_channels": 32, "channel_mult": [1, 1, 1, 1, 2], "num_res_blocks": 1, "z_channels": 16}
_SMALL_VQGAN |= {"quantized_embed_dim": 16, "num_embeddings": 512}
_SMALL_CLIP = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}


def write_small_models(folder: Path) -> dict[str, Path]:
    """By the names that the shard jobs give their encoders."""
    return {
        "f16": write_vq(folder / "vqgan", {"_class_name": "VQGANModel", **_SMALL_VQGAN}),
        "f8": write_vq(
            folder / "paella", {"_class_name": "PaellaVQModel", "levels": 3, "c_hidden": 64, "codebook_size": 512}
        ),
        "clip": write_clip_text(folder / "clip", _SMALL_CLIP),
    }


def write_vq(folder: Path, config: dict[str, Any]) -> Path:
    torch.manual_seed(0)
    network = (Vqgan if config["_class_name"] == "VQGANModel" else Paella)(config).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if name.endswith("gammas"):
            parameter.normal_(std=0.5)
    # Codes near the latents, or every picture would get the same few.
    picture = torch.nn.functional.interpolate(torch.rand(1, 3, 8, 8), (128, 128))
    latents = network(Plain(), picture).flatten(2)[0].T
    network.codebook.copy_(latents.mean(0) + latents.std(0) * torch.randn_like(network.codebook))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), folder / "model.safetensors")
    return folder


def write_clip_text(folder: Path, config: dict[str, Any]) -> Path:
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    tokenizer = write_clip_tokenizer(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = {"vocab_size": len(tokenizer), **ids, **config}
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**settings)).save_pretrained(folder)
    return folder


def write_clip_tokenizer(folder: Path) -> Any:
    """A token for each character."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={t: at for at, t in enumerate(tokens)}, merges=[], model_max_length=77)
    tokenizer.save_pretrained(folder)
    return tokenizer
