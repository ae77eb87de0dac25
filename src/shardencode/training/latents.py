"""A VAE's stored mean and deviation as the latents that a model is trained on, of a picture or its mirrored twin."""

from typing import Any, NamedTuple

import numpy as np
import torch

from shardencode.errors import UsageError
from shardencode.media.scaling import Scaling, scaling_in
from shardencode.training.contents import Contents, Item

_SIDE_KEYS = ("flip", "same_view_as")


class _Vae(NamedTuple):
    """Where its values are."""

    mean: str  # A field.
    std: str | None  # Another, if there is anything to draw.
    scaling: Scaling  # From the manifest.


class Latents:
    """`asked` may name `ENCODER.latents` beside fields. If it names nothing of any VAE, all VAEs are given."""

    def __init__(self, contents: Contents, is_drawn: bool, asked: list[str]) -> None:
        self._contents, self._outputs = contents, contents.outputs_by_encoder()
        self._settings = {
            name: contents.settings(next(iter(own.values())), name) for name, own in self._outputs.items()
        }
        vaes = [name for name, own in self._outputs.items() if self._settings[name]["type"] == "vae" and "mean" in own]
        if not vaes:
            raise UsageError(f"{contents.root} holds the mean of no vae encoder. Leave `latents` out.")
        twins = self._twins()
        self.chosen = [name for name in asked if name not in {f"{vae}.latents" for vae in vaes}]
        self.chosen = list(contents.chosen(self.chosen)) if self.chosen or not asked else []
        named = [vae for vae in vaes if f"{vae}.latents" in asked]
        by_field = [vae for vae in vaes if self._outputs[vae]["mean"] in self.chosen]
        named = named if named or by_field else vaes
        vaes = list(dict.fromkeys([*by_field, *named, *(twins[vae] for vae in named if vae in twins)]))
        used = [name for name, own in self._outputs.items() if name in vaes or set(own.values()) & set(self.chosen)]
        twins = {name: twin for name, twin in twins.items() if name in used and twin in used}
        self._require_all_twins(twins, [n for n in used if n in vaes or "same_view_as" in self._settings[n]])
        found = {name: self._vae(name, is_drawn) for name in vaes}
        self._vaes = {name: vae for name, vae in found.items() if name not in twins.values()}
        self.fields = [*self.chosen, *(field for vae in found.values() for field in vae[:2] if field)]  # To read.
        self._mirrored = {
            field: self._outputs[twin][output]
            for name, twin in twins.items()
            for output, field in self._outputs[name].items()
            if field in self.fields and output in self._outputs[twin]
        }
        self.fields = list(dict.fromkeys([*self.fields, *self._mirrored.values()]))
        self._hidden = {*self.fields} - {*self.chosen} | {f for t in twins.values() for f in self._outputs[t].values()}

    def draw(self, item: Item, chance: np.random.Generator) -> Item:
        if chance.random() < 0.5:  # Once for all encoders, so that they stay in line.
            item = item | {field: item[twin] for field, twin in self._mirrored.items()}
        drawn = {name: value for name, value in item.items() if name not in self._hidden}
        for name, (mean, std, scaling) in self._vaes.items():
            z = item[mean].float().numpy()
            if std:
                z = z + item[std].float().numpy() * chance.standard_normal(z.shape, np.float32)
            drawn[f"{name}.latents"] = torch.from_numpy(scaling.apply(z))
        return drawn

    def _vae(self, name: str, is_drawn: bool) -> _Vae:
        root, outputs = self._contents.root, self._outputs[name]
        if not (scaling := scaling_in(self._contents.encoders[name])):
            raise UsageError(
                f"{root} does not say how the latents of {name} are scaled, because its VAE came without a config.\n"
                f"Leave `latents` out and scale {outputs['mean']} yourself, or encode it with encoders.{name}.config."
            )
        if is_drawn and scaling.drawn and "std" not in outputs:
            raise UsageError(f'{root} does not hold {name}.std, so no latents can be drawn. Use latents="mean".')
        return _Vae(outputs["mean"], outputs["std"] if is_drawn and scaling.drawn else None, scaling)

    def _twins(self) -> dict[str, str]:
        """For an encoder that has one, the encoder that differs from it only in seeing the mirrored picture."""
        return {
            name: twin
            for name in self._settings
            for twin in self._settings
            if self._is_mirrored(twin) > self._is_mirrored(name) and self._sideless(name) == self._sideless(twin)
        }

    def _is_mirrored(self, name: str) -> bool:
        recipe = self._contents.recipe
        leader = recipe.get(f"encoders.{name}.same_view_as")
        return bool(recipe.get(f"encoders.{name}.flip") or recipe.get(f"encoders.{leader}.flip"))

    def _sideless(self, name: str) -> dict[str, Any]:
        return {key: value for key, value in self._settings[name].items() if key not in _SIDE_KEYS}

    def _require_all_twins(self, twins: dict[str, str], aligned: list[str]) -> None:
        for name in (name for name in aligned if twins and name not in (*twins, *twins.values())):
            plain, twin = next(iter(twins.items()))
            raise UsageError(
                f"in {self._contents.root}, {plain} has the mirrored twin {twin} and {name} has none, so a drawn twin "
                f"would not match it.\nName `fields` without those of {twin} or of {name}, or store a twin of {name}."
            )
