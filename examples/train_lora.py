"""Train a LoRA for FLUX.1 on a cache. Start it again, and it goes on from its last checkpoint.

    shardencode run diffusers --model black-forest-labs/FLUX.1-dev --input pictures --output cache
    python examples/train_lora.py cache lora

For several GPUs, start it with `accelerate launch` or `torchrun`.
`pipeline.load_lora_weights("lora")` loads the result.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import FluxPipeline, FluxTransformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

import shardencode

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]


def flow_loss(transformer, batch, generator, has_guidance):
    """From a point between a picture's latents and noise, the model predicts the direction to the noise."""
    latents = batch["vae.latents"]  # Already drawn and scaled.
    count, _, height, width = latents.shape
    latents = FluxPipeline._pack_latents(latents, *latents.shape)
    noise = torch.randn(latents.shape, generator=generator).to(latents)
    time = torch.randn(count, generator=generator).sigmoid().to(latents)
    (predicted,) = transformer(
        hidden_states=torch.lerp(latents, noise, time[:, None, None]),
        timestep=time,
        guidance=torch.ones_like(time) if has_guidance else None,
        encoder_hidden_states=batch["prompt.prompt_embeds"],
        pooled_projections=batch["prompt.pooled_prompt_embeds"],
        txt_ids=batch["prompt.text_ids"][0],
        img_ids=FluxPipeline._prepare_latent_image_ids(count, height // 2, width // 2, latents.device, latents.dtype),
        return_dict=False,
    )
    return torch.nn.functional.mse_loss(predicted.float(), noise - latents)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", help="an output of the job diffusers")
    parser.add_argument("output", type=Path, help="a folder for the LoRA and its checkpoint")
    parser.add_argument("--model", help="a Hub id or a folder, if not the cache's")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=1, help="on each GPU")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--rank", type=int, default=16, help="of the LoRA")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    options = parser.parse_args(arguments)

    has_gpu = torch.cuda.is_available()
    accelerator = Accelerator(cpu=not has_gpu, mixed_precision="bf16" if has_gpu else "no")
    loader = shardencode.Loader(options.cache, options.batch_size, latents="sample", repeats="repeats", drop_last=False)
    prompt = loader.encoders.get("prompt", {})
    if prompt.get("pipeline") != "FluxPipeline":
        parser.error(f"{options.cache} is not of FLUX.1. For another model, change the transformer and flow_loss.")

    dtype = torch.bfloat16 if has_gpu else torch.float32
    model = options.model or prompt["model"]
    transformer = FluxTransformer2DModel.from_pretrained(model, subfolder="transformer", torch_dtype=dtype)
    transformer.requires_grad_(False).enable_gradient_checkpointing()
    torch.manual_seed(0)
    transformer.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=LAYERS))
    cast_training_params(transformer, torch.float32)
    optimizer = torch.optim.AdamW([each for each in transformer.parameters() if each.requires_grad])
    wrapped, optimizer = accelerator.prepare(transformer.train(), optimizer)  # The loader shares itself out.

    checkpoint, step = options.output / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        set_peft_model_state_dict(transformer, state["lora"])
        optimizer.load_state_dict(state["optimizer"])
        loader.load_state_dict(state["loader"])
        step = state["step"]
    optimizer.param_groups[0]["lr"] = options.learning_rate

    def save():
        lora = get_peft_model_state_dict(transformer)
        FluxPipeline.save_lora_weights(options.output, transformer_lora_layers=lora)
        state = {"lora": lora, "optimizer": optimizer.state_dict(), "loader": loader.state_dict(), "step": step}
        torch.save(state, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").replace(checkpoint)

    while step < options.steps:
        for batch in loader:  # One epoch.
            tensors = {name: value.to(accelerator.device) for name, value in batch.items() if torch.is_tensor(value)}
            generator = torch.Generator().manual_seed(step * accelerator.num_processes + accelerator.process_index)
            loss = flow_loss(wrapped, tensors, generator, transformer.config.guidance_embeds)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(wrapped.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"step {step}: loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}", flush=True)
            if accelerator.is_main_process and (step % options.save_every == 0 or step == options.steps):
                save()
            if step == options.steps:
                break
    accelerator.end_training()


if __name__ == "__main__":
    main()
