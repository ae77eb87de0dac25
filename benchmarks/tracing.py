"""Full-size models on fake CUDA tensors, which have shapes, dtypes and layouts, and need no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks import inputs
from shardencode.encoders.t5 import tune_t5
from shardencode.encoders.vq import LoadedVq
from shardencode.media.pixels import Pixels
from shardencode.networks.autoencoder_dc import AutoencoderDc
from shardencode.networks.autoencoder_kl import AutoencoderKl
from shardencode.networks.autoencoder_wan import AutoencoderWan
from shardencode.networks.fused import fused_at
from shardencode.networks.kernels import launching
from shardencode.networks.paella import Paella
from shardencode.networks.vqgan import Vqgan

BATCH = 160  # Of the main job.
VAE_BATCH, T5_BATCH = 2, 8  # As the diffusion jobs have them.
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}


@dataclass(frozen=True)
class Step:
    """One of torch's operations, or one of our kernels."""

    name: str
    tensors: list[torch.Tensor]  # Read or written.
    launch: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None  # Our kernel, its arguments and its constants.
    flops: int = 0  # Of its products.

    @property
    def nbytes(self) -> int:
        """Each tensor once, less what it only repeats by broadcasting."""
        real = (torch.Size(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in self.tensors)
        return sum(shape.numel() * tensor.element_size() for shape, tensor in zip(real, self.tensors, strict=True))


def trace_vq(name: str, dtype: str = "fp16") -> list[Step]:
    """The second batch, when the weights have been prepared."""
    with torch.device("meta"):
        network = {"vqgan": Vqgan, "paella": Paella}[name](inputs.config(name))
    pixels, codes = Pixels(256, 256, "crop", "float_bilinear"), network.codebook.shape
    with _recording() as steps:
        encoder = LoadedVq(pixels, _on_fake_gpu(network), torch.empty(codes, device="cuda"))
        encoder.fuse(dtype)
        for _ in range(2):
            batch = torch.empty(BATCH, 256, 256, 3, device="cuda")
            steps.clear()
            encoder.encode_fused(batch)
    return steps


def trace_clip() -> list[Step]:
    with torch.device("meta"):
        network = transformers.CLIPTextModel(transformers.CLIPTextConfig(**inputs.config("clip")))
    with _recording() as steps:
        _on_fake_gpu(network)(input_ids=torch.empty(BATCH, 77, dtype=torch.long, device="cuda"))
    return steps


def trace_vae(job: str, precision: str = "bf16") -> list[Step]:
    """At 1024 x 1024."""
    import diffusers

    config = inputs.config("vaes")[job]
    with torch.device("meta"):
        vae = getattr(diffusers, config["_class_name"]).from_config(config)
    network = {"flux": AutoencoderKl, "qwen_image": AutoencoderWan, "sana": AutoencoderDc}[job](vae)
    with _recording() as steps:
        ops, network = fused_at(precision), _on_fake_gpu(network)
        for _ in range(2):
            images = torch.empty(VAE_BATCH, 1024, 1024, 3, device="cuda").permute(0, 3, 1, 2)
            steps.clear()
            network(ops, images)
    return steps


def trace_t5() -> list[Step]:
    """In bf16, with 512 tokens and no mask, as FLUX has it."""
    with torch.device("meta"):
        network = transformers.T5EncoderModel(transformers.T5Config(**T5_XXL)).bfloat16()
    with _recording() as steps:
        _on_fake_gpu(tune_t5(network))(input_ids=torch.empty(T5_BATCH, 512, dtype=torch.long, device="cuda"))
    return steps


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, operation, types, arguments=(), settings=None):
        result, name = operation(*arguments, **(settings or {})), operation.overloadpacket.__name__
        if name == "convolution" and arguments[0].stride(1) == 1:
            # cuDNN keeps the channels last. With no card to ask, torch supposes that bf16 does not go to cuDNN.
            result = torch.empty_like(result, memory_format=torch.channels_last)
        written = _tensors(result)
        if written and not operation.is_view and "empty" not in name and name != "_unsafe_view":
            read = written if name == "embedding" else _tensors((arguments, settings))  # That reads only some rows.
            count = flop_registry.get(operation.overloadpacket)
            flops = count(*arguments, **(settings or {}), out_val=result) if count else 0
            self.steps.append(Step(name, read + written, flops=flops))
        return result

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        self.steps.append(Step(kernel.__name__, _tensors(arguments), (kernel, arguments, constants)))

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *more: Any, **named: Any
    ) -> torch.Tensor:
        """torch would ask the card which of its kernels to use. None of them stores the scores."""
        result, flops = torch.empty_like(query), 4 * query.numel() * key.shape[-2]
        self.steps.append(Step("attention", _tensors([query, key, value, more, named, result]), flops=flops))
        return result


@contextmanager
def _recording() -> Iterator[list[Step]]:
    recorder = _Recorder()
    with (
        mock.patch.object(launching, "launch", recorder.launch),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", recorder.attend),
        FakeTensorMode(),
        torch.no_grad(),
        recorder,
    ):
        yield recorder.steps


def _on_fake_gpu(network: torch.nn.Module) -> torch.nn.Module:
    for module in network.modules():
        for table in (module._parameters, module._buffers):
            table.update(
                {n: torch.empty(t.shape, dtype=t.dtype, device="cuda") for n, t in table.items() if t is not None}
            )
    return network.eval()


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
