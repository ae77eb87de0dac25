"""Each pipeline of the installed library, through the checks that a checkpoint of it would meet.

There is no checkpoint, so its parts are of the classes that the pipeline names, with their default configs.
"""

import contextlib
import inspect
import typing
import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import diffusers
import tokenizers
import torch
import transformers

from shardencode.encoders.pipelines.calls import parameters_of
from shardencode.encoders.pipelines.checkpoint import UNUSED_PARTS
from shardencode.encoders.pipelines.conditioning import find_conditioning
from shardencode.encoders.pipelines.latents import find_latents, try_encoder
from shardencode.encoders.pipelines.stand_ins import PICTURE_ENCODER, Unknown, assembled, model_stand_in, text_stand_in
from shardencode.encoders.pretrained import quiet_transformers
from shardencode.encoders.vae_kinds import KINDS
from shardencode.errors import first_line

# The test suite compares these with real calls of small models.
TESTED = tuple(
    f"{family}Pipeline"
    for family in (
        *("StableDiffusion", "StableDiffusionXL", "StableDiffusion3", "Flux", "Flux2Klein", "Sana", "PixArtSigma"),
        *("Lumina2", "CogView4", "ZImage", "QwenImage", "QwenImageEdit", "HunyuanDiT"),
    )
)

_SOURCES = {"image", "images", "video", "audio", "conditions", "control_image", "control_video", "conditioning_frames"}
_WIDTH = 32
# Where a class's defaults fit no pipeline, what its checkpoints have in their place.
_UNSET = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "time_embed_dim": 32, "caption_channels": _WIDTH}
_CONFIGS: dict[str, dict[str, Any]] = {
    "AutoencoderKL": {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    | {"block_out_channels": [32] * 4, "shift_factor": 0.1},
    "UNet2DConditionModel": {"sample_size": 32, "block_out_channels": [32] * 4, "layers_per_block": 1}
    | {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    | {"projection_class_embeddings_input_dim": 6 * 8 + _WIDTH},
    "MotionAdapter": {"block_out_channels": [32] * 4, "motion_layers_per_block": 1},
    "AutoencoderKLHunyuanImage": {"in_channels": 3, "out_channels": 3, "latent_channels": 64, "layers_per_block": 1}
    | {"block_out_channels": [128] * 6, "spatial_compression_ratio": 32, "sample_size": 384, "scaling_factor": 0.75},
    "ErnieImageTransformer2DModel": {"text_in_dim": _WIDTH},
    "HiDreamImageTransformer2DModel": {"caption_channels": [_WIDTH] * 2, "llama_layers": [0] * 4},
    "HunyuanDiT2DModel": {"sample_size": 128, "cross_attention_dim": _WIDTH, "cross_attention_dim_t5": _WIDTH},
    "LatteTransformer3DModel": {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000},
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
}
# Parts that a pipeline's annotations do not give.
_PARTS: dict[str, dict[str, Any]] = {
    "LatentConsistencyModelPipeline": {"unet": {"time_cond_proj_dim": 32}},
    "StableDiffusionModelEditingPipeline": {"scheduler": diffusers.DDIMScheduler},
    "SanaSprintPipeline": {"scheduler": diffusers.SCMScheduler},
    "SanaVideoPipeline": {"vae": diffusers.AutoencoderKLWan},
}


class PipelineVerdict(NamedTuple):
    """On one pipeline."""

    name: str  # Its class.
    status: Literal["tested", "accepted", "refused"]
    needs_only_text: bool
    cause: str = ""  # Of a refusal.


def pipeline_classes() -> dict[str, Any]:
    names = (name for name in dir(diffusers) if name.endswith("Pipeline"))
    with warnings.catch_warnings(action="ignore"):
        quiet_transformers(), diffusers.utils.logging.set_verbosity_error()
        found = {name: getattr(diffusers, name) for name in names}
    return {n: kind for n, kind in found.items() if diffusers.DiffusionPipeline in getattr(kind, "__mro__", ())[1:]}


def needs_only_text(kind: Any) -> bool:
    """It has `encode_prompt`, and its call takes no picture, video or sound to start from."""
    return _has_prompt(kind) and not parameters_of(kind).keys() & _SOURCES


def _has_prompt(kind: Any) -> bool:
    return "prompt" in parameters_of(kind) and hasattr(kind, "encode_prompt")


def judge(name: str, kind: Any) -> PipelineVerdict:
    verdict = partial(PipelineVerdict, name, needs_only_text=needs_only_text(kind))
    try:
        if not _has_prompt(kind):
            raise Unknown("it has no encode_prompt")
        with warnings.catch_warnings(action="ignore"), _of_defaults():
            pipeline = assembled(kind, dict(_parts(kind)), torch.device("cpu"))
        if getattr(pipeline, "vae", None) is None:
            raise Unknown("it has no vae")
        find_latents(pipeline, find_conditioning(pipeline, {}, has_picture=False).call)
        if type(pipeline.vae).__name__ not in KINDS:
            try_encoder(pipeline.vae.to("meta"))
    except Unknown as unknown:
        return verdict(status="refused", cause=str(unknown))
    return verdict(status="tested" if name in TESTED else "accepted")


@contextlib.contextmanager
def _of_defaults() -> Iterator[None]:
    try:
        yield
    except Unknown:
        raise
    except Exception as error:
        raise Unknown(f"it cannot be built without a checkpoint: {first_line(error):.200}") from error


def _parts(pipeline_class: Any) -> Iterator[tuple[str, Any]]:
    hints = typing.get_type_hints(pipeline_class.__init__)
    for name in inspect.signature(pipeline_class).parameters.keys() & hints.keys():
        kind = next(iter(typing.get_args(hints[name])), hints[name])
        own = _PARTS.get(pipeline_class.__name__, {}).get(name, {})
        kind, config = (own, {}) if isinstance(own, type) else (kind, own)
        if not isinstance(kind, type) or name in (*UNUSED_PARTS, PICTURE_ENCODER):
            continue
        if issubclass(kind, transformers.PreTrainedModel):
            if not kind.__module__.startswith("transformers."):
                raise Unknown(f"its {name} is a {kind.__name__}, which is no class of diffusers or transformers")
            yield name, text_stand_in(name, partial(_text_model, kind))
        elif issubclass(kind, diffusers.ModelMixin):
            if kind is diffusers.AutoencoderKL and _has_wide_latents(hints.get("transformer")):
                config = {"latent_channels": 16}
            yield name, model_stand_in(name, partial(kind, **_config(kind) | config))
        elif "scheduler" in name:
            yield name, _scheduler(kind)
        elif "guider" in name:
            yield name, diffusers.ClassifierFreeGuidance()
        elif "tokenizer" in name or name in ("processor", "text_processor"):
            yield name, _tokenizer()


def _has_wide_latents(denoiser: Any) -> bool:
    channels = inspect.signature(denoiser).parameters.get("in_channels") if isinstance(denoiser, type) else None
    return bool(channels and channels.default in (16, 64))


def _config(kind: Any) -> dict[str, Any]:
    """Two layers are enough, and are built sooner."""
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    layers = {name: 2 for name, value in defaults.items() if name.endswith("layers") and type(value) is int}
    unset = {name: value for name, value in _UNSET.items() if defaults.get(name, 0) is None}
    return layers | unset | _CONFIGS.get(kind.__name__, {})


def _text_model(kind: Any) -> Any:
    """Only its name, config and `forward` are of use."""
    config = transformers.PreTrainedConfig(hidden_size=_WIDTH, num_hidden_layers=40, projection_dim=_WIDTH)
    config.max_position_embeddings, config.d_model = 77, _WIDTH

    def forward(self: Any, input_ids: Any, attention_mask: Any) -> None: ...

    model = type(kind.__name__, (transformers.PreTrainedModel,), {"forward": forward})(config)
    model.final_layer_norm = torch.nn.LayerNorm(_WIDTH)
    return model


def _scheduler(kind: Any) -> Any:
    if hasattr(kind, "step"):
        return kind()
    return (
        diffusers.FlowMatchEulerDiscreteScheduler if kind is diffusers.SchedulerMixin else diffusers.DDIMScheduler
    )()


@cache
def _vocabulary() -> Any:
    words = ["<pad>", "<unk>", "</s>", "a", "red", "cat", "dog"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return backend


def _tokenizer() -> Any:
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.TokenizersBackend(
        tokenizer_object=_vocabulary(), pad_token="<pad>", eos_token="</s>", model_max_length=77, chat_template=template
    )
