"""Small models of the real classes, saved as they are published."""

import json

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import BPE

from shardencode.demo.untrained import write_clip_tokenizer

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3}
TEXT = TOWER | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}


def save(model, folder, *others):
    for part in (model.eval(), *others):
        part.save_pretrained(folder)
    return folder


def clip(folder, size=64, patch=16, seed=0):
    torch.manual_seed(seed)
    vision = TOWER | {"image_size": size, "patch_size": patch}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=vision, projection_dim=24))
    write_clip_tokenizer(folder)
    return save(model, folder, transformers.CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size))


def siglip(folder):
    torch.manual_seed(0)
    vision = TOWER | {"image_size": 108, "patch_size": 4}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=TEXT, vision_config=vision))
    write_clip_tokenizer(folder)
    return save(model, folder, transformers.SiglipImageProcessor(size={"height": 108, "width": 108}))


def dinov2(folder):
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TOWER, image_size=98, patch_size=14))
    statistics = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    return save(model, folder, transformers.BitImageProcessor(size={"shortest_edge": 64}, crop_size=56, **statistics))


def vit(folder):
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**TOWER, image_size=64, patch_size=16))
    return save(model, folder, transformers.ViTImageProcessor(size={"height": 64, "width": 64}))


def text_model(folder, model):
    write_clip_tokenizer(folder)
    return save(model, folder)


def gemma(folder):
    torch.manual_seed(0)
    settings = {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 0.05, "initializer_range": 0.3}
    return text_model(folder, transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**TEXT, **settings)))


def gemma_3(folder):
    config = transformers.Gemma3TextConfig(**TEXT, num_key_value_heads=2, head_dim=8)
    return text_model(folder, transformers.Gemma3ForCausalLM(config))


def llama(folder):
    torch.manual_seed(0)
    return text_model(folder, transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)))


def t5(folder):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=514, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_heads=4)
    return text_model(folder, transformers.T5ForConditionalGeneration(config))


def sdxl(folder):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[32, 32], scaling_factor=0.13025, shift_factor=0.1)
    config = transformers.CLIPTextConfig(**TEXT, projection_dim=24)
    first, second = transformers.CLIPTextModel(config), transformers.CLIPTextModelWithProjection(config)
    tokenizers = [write_clip_tokenizer(folder / name) for name in ("tokenizer", "tokenizer_2")]
    tokenizers[1].pad_token = "!"  # As in the published pipeline.
    tokenizers[1].save_pretrained(folder / "tokenizer_2")
    for name, model in (("vae", vae), ("text_encoder", first), ("text_encoder_2", second)):
        save(model, folder / name)
    return diffusers.StableDiffusionXLPipeline(
        vae, first, second, *tokenizers, None, diffusers.EulerDiscreteScheduler()
    )


def vae(folder):
    sdxl(folder)
    return folder / "vae"


def random_vae(kind, **changes):
    """Each halves an image's sides."""
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    blocks |= {"block_out_channels": [32, 64], "layers_per_block": 1, "latent_channels": 4}
    video = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    video |= {"latents_mean": [0.1, 0.2, 0.3, 0.4], "latents_std": [1.5, 2.5, 3.5, 4.5]}
    half = {"block_types": ["ResBlock", "EfficientViTBlock"], "block_out_channels": [8, 8]}
    half |= {"layers_per_block": [1, 1], "qkv_multiscales": [[], [5]]}
    deep = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in half.items()}
    settings = {
        "AutoencoderKL": blocks | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
        "AutoencoderKLFlux2": blocks,
        "AutoencoderKLQwenImage": video,
        "AutoencoderKLWan": video,
        "AutoencoderDC": deep | {"latent_channels": 4, "attention_head_dim": 2, "scaling_factor": 0.41407},
    }[kind]
    model = getattr(diffusers, kind)(**settings | changes).eval().requires_grad_(False)
    if kind == "AutoencoderKLFlux2":
        model.bn.running_mean.normal_()
        model.bn.running_var.uniform_(1, 3)
    return model


def byte_tokenizer(folder, is_bracketed=False, **settings):
    """A token for each byte, in both cases. The caption gets a start token, and an end token if `is_bracketed`."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<s>", "</s>", "<unk>"]
    backend = Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    form = "<s> $A </s>" if is_bracketed else "<s> $A"
    backend.post_processor = processors.TemplateProcessing(form, special_tokens=[("<s>", 257), ("</s>", 258)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **special, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def qwen_vl():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 10000.0}
    text = TEXT | {"num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()


def open_clip_model(folder, vision):
    import open_clip
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": vision | {"image_size": 224}}
    config["text_cfg"] = {"width": 16, "heads": 2, "layers": 1, "vocab_size": 64, "context_length": 8}
    model = open_clip.CLIP(**config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):  # They start at zero, which would hide the residual branches.
            torch.nn.init.ones_(parameter)
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model


def timm_model(folder, name, **arguments):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, **arguments).eval()
    folder.mkdir()
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model
