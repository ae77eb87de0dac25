"""Codes from the VQGAN and Paella checkpoints of open-muse."""

from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import NOT_FINITE, Facts, FusableEncoder, Results, Saving
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pixel_input import LoadedPixelEncoder, PixelSettings, as_images, relative, with_pixels
from shardencode.encoders.pretrained import loading, refuse_missing
from shardencode.errors import UsageError
from shardencode.media.pixels import Pixels

if TYPE_CHECKING:
    import torch

    from shardencode.networks.operations import Operations


class VqSettings(PixelSettings):
    """`type = "vq"`."""

    outputs: ClassVar = ("codes",)
    spatial_axes: ClassVar = {"codes": (0, 1)}

    def examine(self, facts: Facts) -> Facts:
        files = facts.files["model"]
        config = files.config()
        if config.get("_class_name") == "VQGANModel":
            factor = 2 ** (len(config.get("channel_mult", (1, 1, 2, 2, 4))) - 1)
            size = config.get("num_embeddings", 1024)
        elif config.get("_class_name") == "PaellaVQModel":
            factor, size = 2 ** config.get("levels", 2), config.get("codebook_size", 8192)
        else:
            raise UsageError(
                f"{files.folder / 'config.json'} has _class_name {config.get('_class_name')}, and a vq encoder "
                f"needs VQGANModel or PaellaVQModel. Correct {self.where}.model."
            )
        pixels = self.pixels(Pixels(256, 256, "crop", "float_bilinear"), factor)
        side = pixels.resolution
        if side < factor or (side % 2 and config["_class_name"] == "PaellaVQModel"):
            raise UsageError(f"{self.where}.resolution = {side} does not fit this model. Use a multiple of {factor}.")
        return with_pixels(
            facts,
            pixels,
            {"codebook_size": size, "shapes": {"codes": [-1, -1] if pixels.buckets else [(side // factor) ** 2]}},
            gpu_precision="fp16",
            cpu_batch_size=1,  # One image's activations stay in the cache.
            savings={"codes": Saving({"dtype": "int16"}, 2)} if size <= 1 << 15 else {},
            is_fusable=True,
        )

    def load(self, facts: Facts, device: "torch.device") -> "LoadedVq":
        network = facts.shared((), device, lambda: self._network(facts, device))
        return LoadedVq(facts.pixels, network, network.codebook.detach())

    def _network(self, facts: Facts, device: "torch.device") -> Any:
        import torch

        from shardencode.networks.paella import Paella
        from shardencode.networks.plain import layout_on
        from shardencode.networks.vqgan import Vqgan

        files = facts.files["model"]
        config = files.config()
        with loading(files, self.where):
            with torch.device("meta"):
                network: Any = (Vqgan if config["_class_name"] == "VQGANModel" else Paella)(config)
            network.load_state_dict(_tensors(files, network.state_dict(), self.where), assign=True)
        return network.eval().requires_grad_(False).to(device, torch.float32, memory_format=layout_on(device))


class LoadedVq(LoadedPixelEncoder, FusableEncoder):
    """A network that gives latents, and the codebook to look them up in."""

    compared: ClassVar = ("codes", "latents")

    def __init__(self, pixels: Pixels | None, network: "torch.nn.Module", codebook: "torch.Tensor") -> None:
        from shardencode.networks.plain import Plain

        super().__init__(pixels)
        self._network, self._codebook, self._plain = network, codebook, Plain()

    def encode(self, batch: "torch.Tensor") -> Results:
        return self._encode_with(self._plain, batch)

    def fuse(self, precision: str) -> None:
        from shardencode.networks.fused import fused_at

        self._fused = fused_at(precision)

    def encode_fused(self, batch: "torch.Tensor") -> Results:
        return self._encode_with(self._fused, batch)

    def distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        # Not the share of equal codes: on a white background, one near-tie can flip most of a picture's.
        latents, last = reference["latents"].float(), len(self._codebook) - 1
        codes, best = ours["codes"].flatten(1), reference["codes"].flatten(1)
        ours_away, best_away = ((latents - self._codebook[each.clamp(0, last)]).norm(dim=-1) for each in (codes, best))
        distance = relative(ours["latents"] - latents, latents) + relative(ours_away - best_away, latents)
        return distance.where(((codes >= 0) & (codes <= last)).all(1), float("inf"))

    def _encode_with(self, ops: "Operations[Any]", batch: "torch.Tensor") -> Results:
        grid = self._network(ops, as_images(batch)).permute(0, 2, 3, 1)
        latents = grid.flatten(1, 2)
        codes = ops.nearest(self._codebook, latents.flatten(0, 1)).view(len(batch), -1)
        # A search hides NaN, so a sample whose latents overflowed gets codes that the writer refuses.
        is_finite = latents.isfinite().flatten(1).all(1, keepdim=True)
        codes = codes.where(is_finite, NOT_FINITE)
        # A flat row of codes would not say which bucket it is from.
        return {"codes": codes.view(grid.shape[:3]) if self.pixels.buckets else codes, "latents": latents}


def _tensors(files: ModelFiles, needed: Results, where: str) -> Results:
    import torch
    from safetensors.torch import load_file

    stored: dict[str, torch.Tensor] = {}
    for path in (files.folder / name for name in files.names):
        if path.suffix == ".safetensors":
            stored |= load_file(path)
        elif path.suffix == ".bin":
            stored |= torch.load(path, map_location="cpu", weights_only=True)
    refuse_missing([name for name in needed if name not in stored], files, where)
    for name, tensor in needed.items():
        if stored[name].shape != tensor.shape:
            raise UsageError(
                f"{files.folder} has {name} as {tuple(stored[name].shape)}, and its config.json needs "
                f"{tuple(tensor.shape)}. Use the config that came with the weights."
            )
    return {name: stored[name] for name in needed}
