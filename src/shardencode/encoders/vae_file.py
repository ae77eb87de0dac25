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


def config_from_shapes(files: ModelFiles, where: str) -> dict[str, Any]:
    """For the layout of Stable Diffusion and FLUX.1, whose code fixes all that the shapes do not say."""
    path = files.folder / files.names[0]
    with open_tensors(path) as file:
        shapes = {name: file.get_slice(stored).get_shape() for name, stored in own_names(file.keys()).items()}
    found = [re.fullmatch(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv2\.weight", name) for name in shapes]
    blocks = sorted((int(match[1]), int(match[2]), shapes[match[0]][0]) for match in found if match)
    latent = shapes.get("decoder.conv_in.weight", [0, 0])[1]
    is_plain = not any(re.match(r"encoder\.down\.\d+\.attn\.|bn\.", name) for name in shapes)
    if not (blocks and is_plain and shapes.get("encoder.conv_out.weight", [0])[0] == 2 * latent):
        raise UsageError(
            f"{path} does not say which VAE it holds. "
            f"Set {where}.config to the Hub id or the folder that has the model's config.json."
        )
    widths = [width for _, block, width in blocks if block == 0]
    return {
        "_class_name": "AutoencoderKL",
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": len(blocks) // len(widths),
        "latent_channels": latent,
        "use_quant_conv": "quant_conv.weight" in shapes,
        "use_post_quant_conv": "post_quant_conv.weight" in shapes,
        "scaling_factor": None,
    }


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
