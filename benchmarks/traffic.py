"""the bytes that the fused main job moves through a GPU's memory, traced on fake tensors"""

from pathlib import Path

from benchmarks.harness import judge
from benchmarks.tracing import BATCH, Step, trace_clip, trace_vq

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
    return judge("GB a sample", [sum(moved.values())], most=1.3) and not found
