"""Codes from the VQGAN and Paella checkpoints of open-muse."""

from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.base import NOT_FINITE, Precision
from shardencode.encoders.fusable import FusableEncoder, Results, relative
from shardencode.encoders.models import Model
from shardencode.errors import UsageError
from shardencode.pixels import Pixels

if TYPE_CHECKING:
    import torch

    from shardencode.networks.operations import Operations


class VqEncoder(FusableEncoder):
    outputs: ClassVar = ("codes",)
    _compared: ClassVar = ("codes", "latents")

    def _configure(self, models: dict[str, Model], wanted: set[str]) -> dict[str, Any]:
        super()._configure(models, wanted)
        self._config = config = self._files.config()
        if config.get("_class_name") == "VQGANModel":
            factor = 2 ** (len(config.get("channel_mult", (1, 1, 2, 2, 4))) - 1)
            size = config.get("num_embeddings", 1024)
        elif config.get("_class_name") == "PaellaVQModel":
            factor, size = 2 ** config.get("levels", 2), config.get("codebook_size", 8192)
        else:
            raise UsageError(
                f"{self._files.folder / 'config.json'} has _class_name {config.get('_class_name')}, and a vq encoder "
                f"needs VQGANModel or PaellaVQModel. Correct {self._where}.model."
            )
        facts = self._use_pixels(Pixels(256, 256, "crop", "float_bilinear"))
        side = self._pixels.resolution
        if side < factor or (side % 2 and config["_class_name"] == "PaellaVQModel"):
            raise UsageError(f"{self._where}.resolution = {side} does not fit this model. Use a multiple of {factor}.")
        return facts | {"codebook_size": size, "shapes": {"codes": [(side // factor) ** 2]}}

    def _gpu_precision(self) -> Precision:
        return "fp16"

    def _cpu_batch_size(self) -> int:
        return 1  # One image's activations stay in the cache.

    def load(self, device: "torch.device") -> None:
        import torch

        from shardencode.networks.paella import Paella
        from shardencode.networks.plain import Plain, layout_on
        from shardencode.networks.vqgan import Vqgan

        with self._loading():
            with torch.device("meta"):
                self._network = (Vqgan if self._config["_class_name"] == "VQGANModel" else Paella)(self._config)
            self._network.load_state_dict(self._tensors(self._network.state_dict()), assign=True)
        self._network.eval().requires_grad_(False).to(device, torch.float32, memory_format=layout_on(device))  # type: ignore[call-overload]
        self._codebook, self._plain = self._network.codebook.detach(), Plain()

    def encode(self, batch: "torch.Tensor") -> Results:
        return self._encode_with(self._plain, batch)

    def _encode_fused(self, batch: "torch.Tensor") -> Results:
        return self._encode_with(self._fused, batch)

    def _encode_with(self, ops: "Operations[Any]", batch: "torch.Tensor") -> Results:
        latents = self._network(ops, self._images(batch)).permute(0, 2, 3, 1).flatten(1, 2)
        codes = ops.nearest(self._codebook, latents.flatten(0, 1)).view(len(batch), -1)
        # A search hides NaN, so a sample whose latents overflowed gets codes that the writer refuses.
        is_finite = latents.isfinite().flatten(1).all(1, keepdim=True)
        return {"codes": codes.where(is_finite, NOT_FINITE), "latents": latents}

    def _distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        # Not the share of equal codes: on a white background, one near-tie can flip most of a picture's.
        latents, last = reference["latents"].float(), len(self._codebook) - 1
        ours_away, best_away = (
            (latents - self._codebook[results["codes"].clamp(0, last)]).norm(dim=-1) for results in (ours, reference)
        )
        distance = relative(ours["latents"] - latents, latents) + relative(ours_away - best_away, latents)
        return distance.where(((ours["codes"] >= 0) & (ours["codes"] <= last)).all(1), float("inf"))

    def _tensors(self, needed: dict[str, "torch.Tensor"]) -> dict[str, "torch.Tensor"]:
        import torch
        from safetensors.torch import load_file

        stored: dict[str, torch.Tensor] = {}
        for path in (self._files.folder / name for name in self._files.files):
            if path.suffix == ".safetensors":
                stored |= load_file(path)
            elif path.suffix == ".bin":
                stored |= torch.load(path, map_location="cpu", weights_only=True)
        self._refuse_missing([name for name in needed if name not in stored])
        for name, tensor in needed.items():
            if stored[name].shape != tensor.shape:
                raise UsageError(
                    f"{self._files.folder} has {name} as {tuple(stored[name].shape)}, and its config.json needs "
                    f"{tuple(tensor.shape)}. Use the config that came with the weights."
                )
        return {name: stored[name] for name in needed}
