"""How a VAE's latents are scaled for the model that is trained on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Scaling:
    """`(z - shift) * scale` by channel. A sample's `z` is C x H x W, or C x T x H x W."""

    scale: Sequence[float]  # One for all channels, or one for each.
    shift: Sequence[float] = (0.0,)  # The same.
    patch: Sequence[int] = (1, 1)  # The height and width of the patches that `pixel_unshuffle` first folds into C.
    drawn: bool = True  # If not, `z` is always the mean: the VAE has no variance, or the model takes its mode.

    def to_json(self) -> dict[str, Any]:
        """What an encoder publishes as `scaling`."""
        numbers = {"scale": list(map(float, self.scale)), "shift": list(map(float, self.shift))}
        return numbers | {"patch": list(self.patch), "drawn": self.drawn}

    def apply(self, z: np.ndarray) -> np.ndarray:
        (rows, columns), (_, *frames, height, width) = self.patch, z.shape
        patches = z.reshape(len(z), *frames, height // rows, rows, width // columns, columns)
        z = np.moveaxis(patches, (-3, -1), (1, 2)).reshape(-1, *frames, height // rows, width // columns)
        shift, scale = (np.array(each, z.dtype).reshape(-1, *[1] * (z.ndim - 1)) for each in (self.shift, self.scale))
        return np.asarray((z - shift) * scale)


def scaling_in(published: Mapping[str, Any]) -> Scaling | None:
    """From an encoder's entry in the manifest: its `scaling` or, failing that, the keys of its VAE's config."""
    if "scaling" in published:
        return Scaling(**published["scaling"])
    factor = published.get("scaling_factor")
    if "latents_mean" in published and "latents_std" in published:
        scale = (factor or 1.0) / np.array(published["latents_std"], np.float64).ravel()
        shift = np.ravel(published["latents_mean"])
        return Scaling(scale.tolist(), shift.tolist(), published.get("patch_size", (1, 1)))
    if factor is None:
        return None
    # Only AutoencoderDC has no key for a shift, and it has no variance.
    return Scaling([factor], [published.get("shift_factor") or 0.0], drawn="shift_factor" in published)
