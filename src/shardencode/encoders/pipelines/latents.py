"""From the VAE's latents to the denoiser's: the inverse of what a pipeline does between its last step and decoding."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardencode.encoders.pipelines.calls import BLANK_SIDE, Call, Seen, parameters_of, watch
from shardencode.encoders.pipelines.stand_ins import Unknown
from shardencode.errors import first_line
from shardencode.media.scaling import Scaling

_FAR = 1024.0  # From zero, so that a slope is exact.
_GRID = 512  # The values that check the map are whole numbers of this fraction.
_CORNER = 8  # The latents along the side of the part that is looked at.
_TRIAL_SIDE = 64


@dataclass(frozen=True)
class LatentSpace:
    """What a pipeline's denoiser works on."""

    scaling: Scaling  # Of the VAE's latents.
    side: float | None  # Of a square with as many latents as a call has by default, unless a picture decides that.
    patch: int | None  # The latents along the side of the denoiser's patch, if that shows.


def find_latents(pipeline: Any, call: Call, *, is_source: bool = False) -> LatentSpace:
    """`is_source`: they are of the picture that the pipeline is given, and may be taken without noise."""
    if getattr(pipeline, "vae", None) is None:
        raise Unknown("it has no vae")
    zero, far, mixed = (watch(pipeline, call, state=state) for state in (torch.zeros_like, _far, _on_grid))
    if mixed.state is None or mixed.decoded is None or mixed.decoded.ndim not in (4, 5):
        raise Unknown("its latents do not go from the scheduler's step to vae.decode")
    # FLUX.2's statistics are of patches, even where they happen to be equal.
    for fold in (2, 4, 1) if hasattr(pipeline.vae, "bn") else (1, 2, 4):
        folded = Scaling([1.0], patch=(fold, fold))
        shifts, reached = (_by_channel(folded, seen) for seen in (zero, far))
        if not all(np.isfinite(each).all() and (each == each[:, :1]).all() for each in (shifts, reached)):
            continue
        if not (rise := reached[:, 0] - shifts[:, 0]).all():
            continue
        scaling = Scaling(_compact(_FAR / rise), _compact(shifts[:, 0]), (fold, fold))
        values = _by_channel(scaling, mixed)
        is_affine = np.abs(values * _GRID - np.round(values * _GRID)).max() < 0.05
        if is_affine and _has_same_channels(values[:, 0], mixed.state):
            if is_source and "image" in parameters_of(pipeline):
                given = watch(pipeline, replace(call, pictures=call.pictures or ("image",)))
                scaling = replace(scaling, drawn=not given.takes_mode)
            side = math.sqrt(math.prod(mixed.decoded.shape[-2:]))
            follows_picture = call.pictures and math.log2(BLANK_SIDE / side).is_integer()
            return LatentSpace(scaling, None if follows_picture else side, _patch(pipeline, mixed, fold))
    raise Unknown("it scales its latents by more than a factor and a shift for each channel")


def _far(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, _FAR)


def _on_grid(like: torch.Tensor) -> torch.Tensor:
    """The same at each step, for a pipeline that steps through parts of its latents."""
    steps = torch.randint(-4 * _GRID, 4 * _GRID, like.shape, generator=torch.Generator().manual_seed(0))
    return (steps / _GRID).to(like.dtype)


def _by_channel(scaling: Scaling, seen: Seen) -> np.ndarray:
    assert seen.decoded is not None
    values = scaling.apply(seen.decoded[0, ..., :_CORNER, :_CORNER].double().numpy())
    return values.reshape(len(values), -1)


def _compact(values: np.ndarray) -> list[float]:
    """With the digits that a config would have, and as one number if all are equal."""
    numbers = [float(f"{value:.7g}") for value in values]
    return numbers if len(set(numbers)) > 1 else numbers[:1]


def _has_same_channels(first: np.ndarray, state: torch.Tensor) -> bool:
    """Whether the first latent has the values that the scheduler's has, in their order. A token may hold several."""
    lines = (state[tuple(slice(None) if at == axis else 0 for at in range(state.ndim))] for axis in range(state.ndim))
    return any(
        np.allclose(own, first, atol=1e-3)
        for line in lines
        if not len(line) % len(first)
        for own in (line[: len(first)], line[:: len(line) // len(first)])
    )


def _patch(pipeline: Any, seen: Seen, fold: int) -> int | None:
    """The pipeline packs patches into tokens, or the denoiser does by its config. A UNet has none."""
    assert seen.state is not None and seen.decoded is not None
    sizes = [math.isqrt(seen.state.shape[-1] // seen.decoded.shape[1])] if seen.state.ndim == 3 else []
    model = seen.denoising[0][0]
    stated = (value for key, value in model.config.items() if key.endswith("patch_size") and value)
    sizes += [int(np.ravel(value)[-1]) for value in stated]
    return max(fold, *sizes) if sizes else fold if model is getattr(pipeline, "unet", None) else None


def try_encoder(vae: Any) -> tuple[int, bool, bool]:
    """For a VAE of any class: its factor, whether it takes frames, and whether it gives a variance."""
    for frames in ([], [1]):
        pixels = torch.zeros(1, 3, *frames, _TRIAL_SIDE, _TRIAL_SIDE, device=vae.device)
        try:
            with torch.no_grad():
                result = vae.encode(pixels, return_dict=False)[0]
            latents = result if isinstance(result, torch.Tensor) else result.mean
            is_usual = not frames or hasattr(result, "parameters")
            if is_usual and latents.shape[2:-2] == tuple(frames) and not _TRIAL_SIDE % latents.shape[-1]:
                return _TRIAL_SIDE // latents.shape[-1], bool(frames), latents is not result
            cause = f"it gives the shape {tuple(latents.shape)}"
        except Exception as error:
            cause = first_line(error)
    raise Unknown(f"its {type(vae).__name__} does not encode a picture: {cause:.200}")
