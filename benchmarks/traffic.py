"""the bytes that the jobs' models move through a GPU's memory, and their arithmetic, traced on fake tensors"""

import math
from pathlib import Path

from benchmarks.harness import judge
from benchmarks.tracing import BATCH, T5_BATCH, VAE_BATCH, Step, trace_clip, trace_t5, trace_vae, trace_vq

COPIES = {"_to_copy", "clone", "copy_"}


def conversions(steps: list[Step]) -> list[str]:
    """Casts and changes of layout from the first convolution or product to the last, cuDNN's own included."""
    products = [at for at, step in enumerate(steps) if step.name in ("convolution", "mm", "addmm", "addmm_")]
    found = []
    for step in steps[products[0] : products[-1] + 1]:
        is_nhwc = step.name != "convolution" or all(tensor.stride(1) == 1 for tensor in step.tensors)
        if step.name in COPIES or not is_nhwc:
            found.append(step.name)
    return found


def run(folder: Path) -> bool:
    traces = {"VQGAN": trace_vq("vqgan"), "Paella": trace_vq("paella"), "CLIP text": trace_clip()}
    moved = {name: sum(step.nbytes for step in steps) / BATCH / 1e9 for name, steps in traces.items()}
    for name, gigabytes in moved.items():
        judge(f"GB a sample, {name}", [gigabytes])
    found = conversions(traces["VQGAN"]) + conversions(traces["Paella"])
    print(f"  casts and changes of layout between convolutions: {', '.join(found) or 'none'}")
    holds = [judge("GB a sample, the main job", [sum(moved.values())], most=1.3), not found]
    holds += _judge("AutoencoderKL", trace_vae("flux"), VAE_BATCH, most_gb=15)
    holds += _judge("AutoencoderKL in tf32", trace_vae("flux", "tf32"), VAE_BATCH)
    holds += _judge("Qwen-Image's VAE", trace_vae("qwen_image"), VAE_BATCH, most_gflop=3000)
    holds += _judge("AutoencoderDC", trace_vae("sana"), VAE_BATCH)
    holds += _judge("T5-XXL", trace_t5(), T5_BATCH, most_gb=12.5)
    return all(holds)


def _judge(
    name: str, steps: list[Step], batch: int, most_gb: float = math.inf, most_gflop: float = math.inf
) -> list[bool]:
    return [
        judge(f"GB a sample, {name}", [sum(step.nbytes for step in steps) / batch / 1e9], most=most_gb),
        judge(f"GFLOP a sample, {name}", [sum(step.flops for step in steps) / batch / 1e9], most=most_gflop),
    ]
