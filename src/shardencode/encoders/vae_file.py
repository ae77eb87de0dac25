"""A VAE that comes as one .safetensors file, alone or inside a whole model's checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors

from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pretrained import refuse_missing
from shardencode.errors import UsageError
from shardencode.wording import some

_PREFIXES = ("first_stage_model.", "vae.")  # In a whole model's checkpoint.


def open_tensors(path: Path, framework: str = "numpy") -> Any:
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.

    try:
        return safetensors.safe_open(path, framework)
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a whole .safetensors file: {error}. Fetch it again.") from None


def own_names(names: Collection[str]) -> dict[str, str]:
    """From the names of the VAE's tensors to those that they have in the file."""
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in names)), "")
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def from_one_file(model_class: Any, config: dict[str, Any], files: ModelFiles, where: str) -> Any:
    """diffusers' `from_single_file` takes only some of the classes, and makes up the tensors that a file lacks."""
    from diffusers.loaders import single_file_utils as converters

    path, network = files.folder / files.names[0], model_class.from_config(config)
    with open_tensors(path, "pt") as file:
        tensors = {name: file.get_tensor(stored) for name, stored in own_names(file.keys()).items()}
    if "encoder.down.0.block.0.conv1.weight" in tensors:
        statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
        # FLUX.2's original file has these two inside its halves.
        tensors = {re.sub(r"^(en|de)coder\.(?=\w*quant_conv)", "", name): tensor for name, tensor in tensors.items()}
        tensors = converters.convert_ldm_vae_checkpoint(tensors, network.config) | statistics
    elif "encoder.middle.0.residual.0.gamma" in tensors:
        tensors = converters.convert_wan_vae_to_diffusers(tensors)
    elif any(name.startswith("encoder.stages.") for name in tensors):
        tensors = converters.convert_autoencoder_dc_checkpoint_to_diffusers(tensors)
    network._fix_state_dict_keys_on_load(tensors)  # Older versions of diffusers had other names for attention.
    needed = network.state_dict()
    unfit = [name for name in tensors if name.startswith(("encoder.", "quant_conv.")) and name not in needed]
    unfit += [name for name, like in needed.items() if name in tensors and tensors[name].shape != like.shape]
    if unfit:
        raise UsageError(f"{path} does not fit its config in {some(unfit, 3)}. Correct {where}.config.")
    refuse_missing([name for name in needed if name not in tensors], files, where)
    network.load_state_dict({name: tensors[name] for name in needed})
    return network.eval().requires_grad_(False)
