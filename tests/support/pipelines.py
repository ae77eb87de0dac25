"""Whole diffusers pipelines of small random models, of the classes that their published checkpoints have."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from support import models

_WORDS = "a red cat dog door on mat night and day , A CAT On Mat".split()
_SPECIAL = ["<pad>", "<unk>", "<s>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_VOCABULARY = {word: at for at, word in enumerate([*_SPECIAL, *_WORDS, "</s>"])}
_IDS = {"vocab_size": len(_VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": _VOCABULARY["</s>"]}
_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2} | _IDS
_CAUSAL = _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
_HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}


def tokenizer(**settings):
    backend = Tokenizer(WordLevel(_VOCABULARY, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [(token, _VOCABULARY[token]) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    backend.add_special_tokens(_SPECIAL)
    template = "{% for m in messages %}day {{ m.content }} ,{% endfor %}{% if enable_thinking %} night{% endif %}"
    settings = {"pad_token": "<pad>", "eos_token": "</s>", "model_max_length": 77, "chat_template": template} | settings
    return transformers.TokenizersBackend(tokenizer_object=backend, **settings)


def _clip(kind=transformers.CLIPTextModel):
    return kind(transformers.CLIPTextConfig(**_TEXT, projection_dim=16))


def t5(width=16):
    config = transformers.T5Config(**_IDS, d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def _gemma():
    return transformers.Gemma2Model(transformers.Gemma2Config(**_CAUSAL))


def _qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 10000.0}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    tokens = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_CAUSAL | {"rope_parameters": rope}, vision_config=vision, **tokens
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def kl(kind="AutoencoderKL", **more):
    """With a shift, which some pipelines do not apply."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return models.random_vae(kind, **blocks, block_out_channels=[8] * 4, norm_num_groups=4, **more)


def _unet(**more):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(sample_size=8, **blocks, **sizes, **more)


def _sd():
    parts = {"unet": _unet(cross_attention_dim=16), "text_encoder": _clip(), "scheduler": _ddim()}
    return parts | {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def _sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    unet = _unet(cross_attention_dim=32, projection_class_embeddings_input_dim=28, **added)
    texts = {"text_encoder": _clip(), "text_encoder_2": _clip(transformers.CLIPTextModelWithProjection)}
    vae = kl(latents_mean=[0.1, -0.2, 0.3, 0.4], latents_std=[1.5, 2.5, 0.5, 4.5])  # As Playground's has.
    return texts | {"unet": unet, "tokenizer_2": tokenizer(), "scheduler": _ddim(), "vae": vae}


def _ddim():
    return diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)


def _sd3():
    sizes = {"joint_attention_dim": 48, "caption_projection_dim": 16, "pooled_projection_dim": 32}
    parts = {name: _clip(transformers.CLIPTextModelWithProjection) for name in ("text_encoder", "text_encoder_2")}
    parts |= {"text_encoder_3": t5(48), "tokenizer_2": tokenizer(), "tokenizer_3": tokenizer()}
    return parts | {"transformer": diffusers.SD3Transformer2DModel(8, 2, 4, **_HEADS, **sizes, out_channels=4)}


def _flux():
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": [2, 2, 4]}
    transformer = diffusers.FluxTransformer2DModel(1, 16, **_HEADS, num_single_layers=1, guidance_embeds=True, **sizes)
    return {"transformer": transformer, "text_encoder": _clip(), "text_encoder_2": t5(), "tokenizer_2": tokenizer()}


def _flux2():
    sizes = {"joint_attention_dim": 48, "axes_dims_rope": [2] * 4, "guidance_embeds": False}
    transformer = diffusers.Flux2Transformer2DModel(1, 16, **_HEADS, num_single_layers=1, **sizes)
    text = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_CAUSAL | {"num_hidden_layers": 4}))
    return {"transformer": transformer, "text_encoder": text, "vae": kl("AutoencoderKLFlux2")}


def _sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    transformer = diffusers.SanaTransformer2DModel(4, 4, **_HEADS, **cross, caption_channels=16, sample_size=16)
    parts = {"transformer": transformer, "text_encoder": _gemma(), "vae": models.random_vae("AutoencoderDC")}
    return parts | {"tokenizer": tokenizer(padding_side="left"), "scheduler": diffusers.DPMSolverMultistepScheduler()}


def _pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        **_HEADS, cross_attention_dim=16, sample_size=32, caption_channels=16
    )
    return {"transformer": transformer, "text_encoder": t5(), "scheduler": diffusers.DPMSolverMultistepScheduler()}


def _lumina2():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_kv_heads": 2, "multiple_of": 16, "cap_feat_dim": 16}
    layers = {"num_layers": 1, "num_refiner_layers": 1, "axes_dim_rope": [4, 2, 2]}
    return {"transformer": diffusers.Lumina2Transformer2DModel(8, 2, 4, **sizes, **layers), "text_encoder": _gemma()}


def _cogview4():
    sizes = {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4, "sample_size": 8}
    text = transformers.GlmModel(transformers.GlmConfig(**_CAUSAL))
    parts = {"transformer": diffusers.CogView4Transformer2DModel(2, 4, 4, **_HEADS, **sizes), "text_encoder": text}
    return parts | {"tokenizer": tokenizer(padding_side="left")}


def _z_image():
    sizes = {"dim": 16, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [4, 2, 2]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=1, n_refiner_layers=1, **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):  # They are made uninitialised.
        torch.nn.init.normal_(token)
    return {"transformer": transformer, "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**_CAUSAL))}


def _qwen_image():
    sizes = {"joint_attention_dim": 16, "axes_dims_rope": [4, 2, 2]}
    vae = models.random_vae("AutoencoderKLQwenImage", base_dim=4, dim_mult=[1] * 4, temperal_downsample=[False] * 3)
    parts = {"transformer": diffusers.QwenImageTransformer2DModel(2, 16, 4, **_HEADS, **sizes), "vae": vae}
    return parts | {"text_encoder": _qwen_vl()}


def _qwen_image_edit():
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 112 * 112})
    processor = transformers.Qwen2VLProcessor(pictures, tokenizer(), transformers.Qwen2VLVideoProcessor())
    return _qwen_image() | {"processor": processor}


def _hunyuan_dit():
    sizes = {"hidden_size": 16, "cross_attention_dim": 16, "cross_attention_dim_t5": 16, "pooled_projection_dim": 8}
    transformer = diffusers.HunyuanDiT2DModel(**_HEADS, in_channels=4, patch_size=2, sample_size=128, **sizes)
    parts = {"transformer": transformer, "text_encoder": transformers.BertModel(transformers.BertConfig(**_TEXT))}
    parts |= {"text_encoder_2": t5(), "tokenizer_2": tokenizer(), "scheduler": diffusers.DDPMScheduler()}
    return parts | {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def _chroma():
    sizes = {"joint_attention_dim": 16, "axes_dims_rope": [2, 2, 4], "approximator_hidden_dim": 16}
    transformer = diffusers.ChromaTransformer2DModel(1, 16, **_HEADS, num_single_layers=1, **sizes)
    return {"transformer": transformer, "text_encoder": t5()}


FAMILIES = {
    "StableDiffusion": _sd,
    "StableDiffusionXL": _sdxl,
    "StableDiffusion3": _sd3,
    "Flux": _flux,
    "Flux2Klein": _flux2,
    "Sana": _sana,
    "PixArtSigma": _pixart,
    "Lumina2": _lumina2,
    "CogView4": _cogview4,
    "ZImage": _z_image,
    "QwenImage": _qwen_image,
    "QwenImageEdit": _qwen_image_edit,
    "HunyuanDiT": _hunyuan_dit,
    "Chroma": _chroma,
}


@functools.cache
def saved(family):
    """Its folder, which the tests of one process share and must not change."""
    folder = Path(tempfile.mkdtemp(prefix="pipeline-"))
    atexit.register(shutil.rmtree, folder)
    torch.manual_seed(0)
    usual = {"vae": kl(), "tokenizer": tokenizer(), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    getattr(diffusers, f"{family}Pipeline")(**usual | FAMILIES[family]()).save_pretrained(folder)
    return folder


def loaded(family):
    diffusers.utils.logging.disable_progress_bar()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(saved(family))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
