"""Decoding stored latents, which is how people check a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardencode import encoders
from shardencode.errors import UsageError
from shardencode.job.building import build_job, class_of
from shardencode.job.file import JobFile
from shardencode.media.arrays import as_tensor
from shardencode.options import keys_of
from shardencode.output import Output
from shardencode.planning.examining import examine_encoders


@dataclass(frozen=True)
class LatentDecoder:
    """Turns one of an output's fields back into pictures."""

    encoder: str  # The one that made the field.
    field: str  # Its name.
    model: Callable[[Any], Any]  # As `load_decoder` gives it.

    def __call__(self, latents: np.ndarray) -> np.ndarray:
        """H x W x 3 or T x H x W x 3, in [0, 1]."""
        import torch

        with torch.inference_mode():
            return np.asarray(self.model(as_tensor(latents).float()).clamp(0, 1).movedim(0, -1))


def open_decoder(output: Output) -> LatentDecoder:
    """For the first field that can be decoded. The encoder is rebuilt from the manifest."""
    manifest = output.manifest
    for field in output.fields:
        name, _, out = field.value.partition(".")
        where = f"encoders.{name}"
        kind, pin = manifest["recipe"].get(f"{where}.type"), manifest["models"].get(f"{where}.model")
        if not pin or kind not in encoders.TYPES or "pixels" not in manifest["encoders"][name]:
            continue
        settings = class_of(encoders, kind)
        if out != settings.outputs[0]:
            continue
        table = {key: manifest["recipe"].get(f"{where}.{key}") for key in ("type", *keys_of(settings))}
        table |= {"model": pin["name"], "subfolder": pin["subfolder"], "revision": pin["asked"]}
        if config := manifest["models"].get(f"{where}.config"):
            table |= {"config": config["name"], "subfolder": config["subfolder"], "revision": config["asked"]}
        if "patch_size" in table:  # It is not stored, and says only what a denoiser would take.
            table["patch_size"] = 1
        table = {key: value for key, value in table.items() if value is not None}
        tables = {"input": manifest["input"], "encoders": {name: table}, "output": {"path": output.root}}
        facts = examine_encoders(build_job(JobFile(manifest["job"], tables)), manifest)[name]
        if facts.files["model"].sha256 != pin["sha256"]:
            raise UsageError(f"{pin['name']} is no longer the model that made {field.name}. Restore it to decode.")
        if model := facts.settings.load_decoder(facts):
            return LatentDecoder(name, field.name, model)
    raise UsageError(f"{output.root} holds no latents of a vae encoder, so there is nothing to --decode.")
