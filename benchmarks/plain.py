"""The method of pre_encode_shards.py, written plainly: one loop, default memory layout, a thread pool for writing.

It shares no code with shardencode. The tests hold it to the script's golden output, and use it as a reference.
"""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

F16 = "openMUSE.vqgan-f16-8192-laion.pth"
F8 = "openMUSE.paellavq-f8-8192-laion.pth"
CLIP = "openMUSE.CLIP-ViT-L-14-DataComp.XL-s13B-b90K-penultimate.pth"

Encode = Callable[[Tensor, list[str]], tuple[Tensor, Tensor, Tensor, list[int]]]


def preprocess(image: Any, resolution: int, device: str = "cpu") -> Tensor:
    pixels = torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1).contiguous().float().div(255)
    height, width = (int(resolution * side / min(image.size)) for side in (image.height, image.width))
    if (width, height) != image.size:
        pixels = F.interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]
    top, left = round((height - resolution) / 2), round((width - resolution) / 2)
    return pixels[:, top : top + resolution, left : left + resolution]


class Quantiser:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.config = json.loads((folder / "config.json").read_text())
        safe = folder / "model.safetensors"
        weights = load_file(safe) if safe.exists() else torch.load(folder / "pytorch_model.bin", weights_only=True)
        self.w = {name: tensor.to(device) for name, tensor in weights.items()}

    def __call__(self, images: Tensor) -> Tensor:
        is_vqgan = self.config["_class_name"] == "VQGANModel"
        latents = self.vqgan(images) if is_vqgan else self.paella(images)
        codebook = self.w["quantize.embedding.weight" if is_vqgan else "vquantizer.codebook.weight"]
        rows = latents.permute(0, 2, 3, 1).reshape(-1, codebook.shape[1])
        if not is_vqgan:  # As open-muse does. Autocast runs this in fp32, and VQGAN's product in fp16.
            return torch.cdist(rows, codebook).argmin(1).view(len(images), -1)
        squares = rows.pow(2).sum(1, keepdim=True) + codebook.pow(2).sum(1)
        return torch.addmm(squares, rows, codebook.T, alpha=-2).argmin(1).view(len(images), -1)

    def conv(self, name: str, x: Tensor, **settings: Any) -> Tensor:
        return F.conv2d(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"), **settings)

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.group_norm(x, 32, self.w[f"{name}.weight"], self.w[f"{name}.bias"], 1e-6)

    def block(self, name: str, x: Tensor) -> Tensor:
        h = self.conv(f"{name}.conv1", F.silu(self.norm(f"{name}.norm1", x)), padding=1)
        h = self.conv(f"{name}.conv2", F.silu(self.norm(f"{name}.norm2", h)), padding=1)
        return h + (x if x.shape == h.shape else self.conv(f"{name}.nin_shortcut", x))

    def attention(self, name: str, x: Tensor) -> Tensor:
        q, k, v = (self.conv(f"{name}.{part}", self.norm(f"{name}.norm", x)).flatten(2) for part in "qkv")
        weights = (torch.einsum("bci,bcj->bij", q, k) / x.shape[1] ** 0.5).softmax(2)
        return x + self.conv(f"{name}.proj_out", torch.einsum("bij,bcj->bci", weights, v).reshape(x.shape))

    def vqgan(self, x: Tensor) -> Tensor:
        config, size = self.config, self.config.get("resolution", 256)
        x = self.conv("encoder.conv_in", x, padding=1)
        for level in range(len(config["channel_mult"])):
            for index in range(config["num_res_blocks"]):
                x = self.block(f"encoder.down.{level}.block.{index}", x)
                if size in config.get("attn_resolutions", [16]) and config["num_res_blocks"] > 1:
                    x = self.attention(f"encoder.down.{level}.attn.{index}", x)
            if level == len(config["channel_mult"]) - 1:
                break
            size //= 2
            if config.get("resample_with_conv", True):
                x = self.conv(f"encoder.down.{level}.downsample.conv", F.pad(x, (0, 1, 0, 1)), stride=2)
            else:
                x = F.avg_pool2d(x, 2)
        x = self.block("encoder.mid.block_1", x)
        if not config.get("no_attn_mid_block"):
            x = self.attention("encoder.mid.attn_1", x)
        x = F.silu(self.norm("encoder.norm_out", self.block("encoder.mid.block_2", x)))
        return self.conv("quant_conv", self.conv("encoder.conv_out", x, padding=1))

    def paella(self, x: Tensor) -> Tensor:
        def normed(x: Tensor) -> Tensor:
            return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], eps=1e-6).permute(0, 3, 1, 2)

        def linear(name: str, x: Tensor) -> Tensor:
            return F.linear(x, self.w[f"{name}.weight"], self.w[f"{name}.bias"])

        x = self.conv("in_block.1", F.pixel_unshuffle(x, 2))
        for level in range(self.config["levels"]):
            if level:
                x = self.conv(f"down_blocks.{2 * level - 1}", x, stride=2, padding=1)
            name = f"down_blocks.{2 * level}"
            g = self.w[f"{name}.gammas"]
            h = F.pad(normed(x) * (1 + g[0]) + g[1], (1, 1, 1, 1), mode="replicate")
            x = x + g[2] * self.conv(f"{name}.depthwise.1", h, groups=x.shape[1])
            h = (normed(x) * (1 + g[3]) + g[4]).permute(0, 2, 3, 1)
            x = x + g[5] * linear(f"{name}.channelwise.2", F.gelu(linear(f"{name}.channelwise.0", h))).permute(
                0, 3, 1, 2
            )
        last = f"down_blocks.{2 * self.config['levels'] - 1}"
        statistics = [self.w[f"{last}.1.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(self.conv(f"{last}.0", x), *statistics)


def real_models(models: dict[str, Path], device: str, in_fp32: bool = False) -> Encode:
    import transformers

    f16, f8 = Quantiser(models["f16"], device), Quantiser(models["f8"], device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["clip"])
    clip = transformers.CLIPTextModel.from_pretrained(models["clip"], dtype=torch.float32).to(device)

    def encode(images: Tensor, captions: list[str]) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        tokens = tokenizer(captions, padding="max_length", truncation=True, return_tensors="pt")
        is_fast = device != "cpu" and not in_fp32
        # The script leaves its text encoder in fp32. TF32 only makes this baseline faster.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_fast
        states = clip(tokens.input_ids.to(device)).last_hidden_state
        with torch.autocast("cuda", enabled=is_fast):
            return f16(images), f8(images), states, tokens.attention_mask.sum(1).tolist()

    return encode


@torch.no_grad()
def encode_shards(
    shards: list[Path],
    output: Path,
    encode: Encode,
    batch_size: int,
    resolution: int = 256,
    device: str = "cpu",
    threads: int = 40,
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    writers = {str(shard): webdataset.TarWriter(str(output / shard.name)) for shard in shards}
    lock = threading.Lock()

    def write(samples: list[dict[str, Any]], *results: Any) -> None:
        for sample, f16, f8, states, length in zip(samples, *results, strict=True):
            tensors = {name: row.clone().cpu() for name, row in ((F16, f16), (F8, f8), (CLIP, states))}
            meta = sample["json"] | {"attention_mask_length": length}
            with lock:
                writers[sample["__url__"]].write({"__key__": sample["__key__"], "json": meta, **tensors})

    def batches() -> Iterator[list[dict[str, Any]]]:
        source = webdataset.WebDataset(list(writers), shardshuffle=False).decode("pil")
        return iter(source.rename(image="jpg;png;jpeg;webp").batched(batch_size, collation_fn=None))

    with ThreadPoolExecutor(threads) as pool:
        futures = []
        for samples in batches():
            images = torch.stack([preprocess(sample.pop("image"), resolution, device) for sample in samples])
            futures.append(pool.submit(write, samples, *encode(images, [sample["txt"] for sample in samples])))
            if len(futures) == threads:
                while futures:
                    futures.pop().result()
        for future in futures:
            future.result()
    for writer in writers.values():
        writer.close()
