"""VAE latents through diffusers."""

import math
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardencode.encoders.contract import EncoderSettings, Facts, FusableEncoder, LoadedEncoder, Results
from shardencode.encoders.file_choice import ModelRequest, read_json
from shardencode.encoders.pixel_input import LoadedPixelEncoder, Normalise, PixelSettings, relative, with_pixels
from shardencode.encoders.pretrained import from_pretrained, loading
from shardencode.encoders.prompt import Pipeline, PromptSettings
from shardencode.encoders.vae_file import from_one_file
from shardencode.encoders.vae_kinds import KINDS, VaeKind, kind_of, untuned
from shardencode.errors import UsageError, need_extra
from shardencode.media.pixels import Pixels
from shardencode.media.scaling import scaling_in
from shardencode.options import attached, option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

    from shardencode.networks.operations import Operations


class VaeSettings(PixelSettings):
    """`type = "vae"`."""

    config: str | None = option(default=None, recipe=False)  # Where the config.json of a one-file model is.
    # The latents along the side of the denoiser's patch, if that is not the usual one for this VAE.
    patch_size: int | None = option(default=None, recipe=False, minimum=1)
    first_frame: bool = False  # It sees a clip's first frame and then zeros, as image-to-video models are given.
    tiling: bool = False  # A clip is encoded in diffusers' overlapping tiles, which takes less memory.
    pipeline: Pipeline | None = attached()  # That of the job's prompt encoder, which tells how latents are scaled.

    may_settle_input: ClassVar = True
    outputs: ClassVar = ("mean", "std", "original_size", "crop_offset")
    integer_outputs: ClassVar = ("original_size", "crop_offset")
    spatial_axes: ClassVar = {"mean": (-2, -1), "std": (-2, -1)}
    weights: ClassVar = ("diffusion_pytorch_model",)

    def usual_outputs(self) -> tuple[str, ...]:
        return ("mean", "std")

    def beside(self, others: Collection[EncoderSettings]) -> EncoderSettings:
        """A job's only VAE may be another than its pipeline came with."""
        prompts = [each for each in others if isinstance(each, PromptSettings)]
        is_only = all(each.model == self.model for each in others if isinstance(each, VaeSettings))
        own = [each for each in prompts if each.model == self.model] or (prompts if is_only else [])
        return replace(self, pipeline=own[0].findings) if own else self

    def varying_axes(self) -> Mapping[str, tuple[int, ...]]:
        axes = self.bucket_axes()
        return {out: (-3, *axes.get(out, ())) for out in self.spatial_axes} if self.has_frames else axes

    def led_by(self, leader: EncoderSettings) -> EncoderSettings:
        """A condition is joined to its clip's latents, so it needs their size."""
        size = self.resolution or (leader.resolution if self.first_frame and isinstance(leader, VaeSettings) else None)
        return PixelSettings.led_by(replace(self, resolution=size), leader)

    def adapted(self, facts: Facts, loaded: LoadedEncoder) -> LoadedEncoder:
        return loaded

    @property
    def _is_one_file(self) -> bool:
        return self.model.lower().endswith((".safetensors", ".sft")) and not Path(self.model).expanduser().is_dir()

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("diffusers", "diffusers", f'{self.where}.type = "vae"')
        if not self._is_one_file:
            if self.config:
                raise UsageError(f"{self.where}.config is for a model that is one .safetensors file. Remove it.")
            return super().model_requests()
        beside = Path(self.model).expanduser().with_name("config.json")
        is_beside = beside.is_file() and "Autoencoder" in str(read_json(beside).get("_class_name"))
        requests = {"model": ModelRequest(self.model, None, None, ())}
        if place := self.config or (is_beside and str(beside.parent)):
            path = Path(place).expanduser()
            place = str(path.parent) if path.name == "config.json" else place
            subfolder = None if Path(place, "config.json").expanduser().is_file() else self.subfolder
            requests["config"] = ModelRequest(place, subfolder, self.revision, self.configs)
        return requests

    def examine(self, facts: Facts) -> Facts:
        files = facts.files["model"]
        if self._is_one_file and "config" not in facts.files:
            # Shapes cannot tell: FLUX.1's and SD3's VAEs have the same, and so have SD's and SDXL's.
            raise UsageError(
                f"{self.model} does not say which VAE it holds, or what scales its latents. "
                f"Set {self.where}.config to the Hub id or the folder that has the model's config.json."
            )
        config = facts.files.get("config", files).config()
        facts = replace(facts, details={"config": config})
        kind = self._in_pipeline(facts, self.pipeline) if self.pipeline else kind_of(config, files, self.where)
        self._check_clips(kind, config["_class_name"])
        scaling = scaling_in(kind.scales) if self.first_frame else None
        can_tile = kind.clips and self.has_frames and not self.tiling
        advice = f"Or set offload = true on the text encoder. {self.where}.tiling = true changes the values a little."
        return with_pixels(
            facts,
            self._view(replace(kind, side=kind.clips.side) if kind.clips and self.has_frames else kind),
            kind.scales | ({"scaling": replace(scaling, drawn=False).to_json()} if scaling else {}),
            usual_input=kind.clips.usual_input() if kind.clips else {},
            memory_advice=advice if can_tile else "",
            details={"config": config, "kind": kind},
            gpu_precision=kind.gpu_precision,
            cpu_batch_size=1,
            is_fusable=kind.is_fusable,
        )

    def _in_pipeline(self, facts: Facts, pipeline: Pipeline) -> VaeKind:
        from shardencode.encoders.pipelines.latents import try_encoder

        files, config = facts.files["model"], facts.details["config"]
        name, load = str(config.get("_class_name")), cache(lambda: self._network(facts))
        if name in KINDS or not name.startswith("Autoencoder"):
            kind = kind_of(config, files, self.where)
        else:
            with pipeline.checkpoint.establishing("latents"):
                kind = untuned(*try_encoder(load()))
            if self.has_frames and kind.takes_frames:
                raise UsageError(f"it is not known which clips {name} takes. Remove input.frames, and encode pictures.")
        leader = facts.leader and facts.leader.settings
        is_source = isinstance(leader, VaeSettings) and leader.read != self.read
        found = pipeline.latents((files.sha256, repr(config)), load, is_source=is_source)
        scaling = replace(found.scaling, drawn=found.scaling.drawn and kind.has_variance)
        patch = found.patch or kind.patch
        side = max(round(found.side / patch), 1) * patch * kind.factor if found.side else kind.side
        clips = kind.clips
        if clips and found.side:  # Rounded up, so that the pipeline's own shape, such as 480 x 832, is a bucket.
            clips = clips._replace(side=math.ceil(found.side / patch) * patch * kind.factor)
        return replace(kind, scales=kind.scales | {"scaling": scaling.to_json()}, patch=patch, side=side, clips=clips)

    def _check_clips(self, kind: VaeKind, name: str) -> None:
        for key in ("first_frame", "tiling"):
            if getattr(self, key) and not (kind.clips and (self.has_frames or self.input.frames)):
                way_out = "Set input.frames" if kind.clips else f"{name} is a VAE of pictures, so remove it"
                raise UsageError(f"{self.where}.{key} is for clips of video. {way_out}.")
        step = kind.clips.factor if kind.clips and self.has_frames else 1
        for length in self.input.lengths:
            if cut := (length - 1) % step:
                raise UsageError(
                    f"input.frames has {length}, and {self.where}.model takes {step}n + 1 frames, so it would cut or "
                    f"pad such a clip. Use {length - cut} or {length - cut + step}."
                )

    def _view(self, kind: VaeKind) -> Pixels:
        patch = self.patch_size or kind.patch
        multiple, resolution = kind.factor * patch, self.resolution or kind.side
        sides = [("buckets", side) for shape in self.buckets for side in shape] if self.buckets else []
        for key, side in sides or [("resolution", resolution)]:
            if side % multiple:
                unpatched = f" For a denoiser without patches, such as a UNet, set {self.where}.patch_size = 1."
                raise UsageError(
                    f"{self.where}.{key} has a side of {side}, which does not fit this model. "
                    f"Use a multiple of {multiple}.{'' if side % kind.factor else unpatched}"
                )
        # The usual buckets suit every denoiser that is trained on this VAE, where the resolution does.
        usual = math.lcm(multiple, kind.factor * kind.patch)
        step = kind.factor if self.buckets else multiple if resolution % usual else usual
        return self.pixels(Pixels(kind.side, kind.side, "crop", "pillow_lanczos"), step)

    def load(self, facts: Facts, device: "torch.device") -> "LoadedVae":
        from shardencode.networks.clips import ImageVae, VideoVae
        from shardencode.networks.plain import layout_on

        def encoder_half() -> Any:
            kind, vae, network = facts.details["kind"], self._network(facts), None
            with loading(facts.files["model"], self.where):
                if kind.network:
                    network = pkgutil.resolve_name(f"shardencode.networks.{kind.network}")(vae)
                    network.to(device, memory_format=layout_on(device))
                if network is None or (kind.clips and self.has_frames):
                    network = VideoVae(vae, network, self.tiling)
                elif self.has_frames:
                    network = ImageVae(network)
                return network.requires_grad_(False).to(device)

        network = facts.shared((repr(facts.details["config"]), self.has_frames, self.tiling), device, encoder_half)
        return LoadedVae(facts, network, Normalise([0.5], [0.5], device), self.first_frame)

    def load_decoder(self, facts: Facts) -> "Callable[[torch.Tensor], torch.Tensor]":
        import torch

        network, kind = self._network(facts), facts.details["kind"]

        def whole(latents: "torch.Tensor") -> "torch.Tensor":
            # Later versions of LTX's decoder are told how noisy the latents are.
            clean = [torch.zeros(1)] if facts.details["config"].get("timestep_conditioning") else []
            return network.decode(latents[None], *clean).sample[0] / 2 + 0.5

        def decode(latents: "torch.Tensor") -> "torch.Tensor":
            if not self.has_frames or kind.clips:
                return whole(latents) if self.has_frames or not kind.takes_frames else whole(latents)[:, 0]
            frames = [whole(frame if kind.takes_frames else frame[:, 0]) for frame in latents.split(1, 1)]
            return torch.cat(frames, 1) if kind.takes_frames else torch.stack(frames, 1)

        return decode

    def _network(self, facts: Facts) -> Any:
        import diffusers

        diffusers.utils.logging.set_verbosity_error()
        files, config = facts.files["model"], facts.details["config"]
        with loading(files, self.where):
            model_class = getattr(diffusers, config["_class_name"])
            if self._is_one_file:
                return from_one_file(model_class, config, files, self.where)
            return from_pretrained(model_class, files, self.where).float()


class LoadedVae(LoadedPixelEncoder, FusableEncoder):
    """One network, with either path's operations."""

    compared: ClassVar = ("mean", "std")

    def __init__(self, facts: Facts, network: Any, normalise: Normalise, first_frame: bool) -> None:
        from shardencode.networks.plain import Plain

        super().__init__(facts.pixels)
        self._network, self._normalise, self._kind = network, normalise, facts.details["kind"]
        self._plain, self._first_frame = Plain(), first_frame

    def prepare(self, sample: Sample) -> dict[str, Any]:
        pixels = super().prepare(sample)
        _, (width, height), left, top, _ = sample.placement(self.pixels)
        return {
            "pixels": pixels,
            "original_size": np.array([height, width], np.int64),
            "crop_offset": np.array([top, left], np.int64),
        }

    def encode(self, batch: Results) -> Results:
        return self._encode_with(self._plain, batch)

    def fuse(self, precision: str) -> None:
        from shardencode.networks.fused import fused_at

        self._fused = fused_at(precision)

    def encode_fused(self, batch: Results) -> Results:
        return self._encode_with(self._fused, batch)

    def distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        import torch

        # As one vector: a published VAE's `std` is so small that its own relative error is large, and means nothing.
        first, second = (torch.cat([each["mean"], each["std"]], 1).float() for each in (ours, reference))
        return relative(first - second, second)

    def inputs_of(self, pixels: "torch.Tensor") -> dict[str | None, Any]:
        unknown = pixels.new_zeros((len(pixels), 2)).long()
        return {"pixels": pixels, "original_size": unknown, "crop_offset": unknown}

    def _encode_with(self, ops: "Operations[Any]", batch: Results) -> Results:
        if (pixels := batch["pixels"]).ndim == 5:
            pixels = self._normalise(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2]).transpose(1, 2)
            if self._first_frame:
                pixels[:, :, 1:] = 0
        else:
            pixels = self._normalise(pixels)
        latents = self._network(ops, pixels).float()
        if not self._kind.has_variance:
            return batch | {"mean": latents, "std": latents.new_zeros(latents.shape)}
        mean, log_variance = latents.chunk(2, dim=1)
        return batch | {"mean": mean, "std": (log_variance.clamp(-30, 20) / 2).exp()}  # diffusers' limits.
