"""the main job with full-size models and random weights, beside the plain implementation"""

from pathlib import Path

import torch
import transformers

from benchmarks import inputs, plain
from benchmarks.harness import alternate, as_written, compare, our_rate, timed


def plain_rate(shards: list[Path], each: int, output: Path, models: dict[str, Path], batch: int, device: str) -> float:
    transformers.logging.disable_progress_bar()
    encode = plain.real_models(models, device)
    with torch.no_grad():  # One-time costs are left out of its figure, and are in ours.
        encode(torch.rand(1 if device == "cpu" else batch, 3, 256, 256, device=device), ["warm up"])
    return len(shards) * each / timed(plain.encode_shards, shards, output, encode, batch, 256, device)


def check_values(ours: Path, theirs: Path, on_gpu: bool) -> None:
    a, b = inputs.stacked(ours), inputs.stacked(theirs)
    equal = [(a[name] == b[name]).float().mean().item() for name in (plain.F16, plain.F8)]
    error = (a[plain.CLIP] - b[plain.CLIP]).abs().max().item()
    print(f"  equal codes: {equal[0]:.2%} and {equal[1]:.2%}; text states within {error:.1e}")
    # On a GPU the plain side searches the codebook in fp16, which flips near-ties.
    assert min(equal) >= (0.5 if on_gpu else 0.99) and error < (0.05 if on_gpu else 1e-4)


def run(folder: Path) -> bool:
    on_gpu = torch.cuda.is_available()
    device, batch, each = ("cuda", 160, 4000) if on_gpu else ("cpu", 8, 8)
    models, shards = inputs.full_size_models(folder), inputs.write_shards(folder / "in", 2, each)
    job = inputs.main_job(folder / "in", folder / "ours", models, f"run.batch_size={batch}")
    sides = (
        lambda: our_rate(job),
        lambda: as_written(plain_rate, shards, each, folder / "plain", models, batch, device),
    )
    first = alternate(*sides, rounds=1)
    check_values(folder / "ours/00000.tar", folder / "plain/00000.tar", on_gpu)
    ours, theirs = (a + b for a, b in zip(first, alternate(*sides, rounds=2), strict=True))
    return compare(f"on the {device}, batch {batch}", ours, theirs, least=0 if on_gpu else 1.3)
