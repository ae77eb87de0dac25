"""what the two opt-in savings give and cost: compact storage, and fast decoding"""

import json
import tarfile
from pathlib import Path

from benchmarks import inputs, plain
from benchmarks.harness import alternate, compare, in_child, judge, run_job
from shardencode.demo.untrained import write_small_models

COMPACT = [
    "encoders.clip.trim=true",
    "encoders.clip.dtype=float16",
    "encoders.f16.dtype=int16",
    "encoders.f8.dtype=int16",
]
AS_NPY = (  # A .pth file is a zip archive, which adds 1.5 kB to each array.
    'output.fields={"f16.npy" = "f16.codes", "f8.npy" = "f8.codes", "clip.npy" = "clip.states", '
    'json = {value = "input.meta", add = {attention_mask_length = "clip.length"}}}'
)


def run(folder: Path) -> bool:
    full_size = inputs.full_size_models(folder)
    inputs.write_shards(folder / "in", 1, 96)
    # The size of a sample does not depend on the VQ models' size.
    models = write_small_models(folder / "small") | {"clip": full_size["clip"]}
    usual, compact = (
        in_child(run_job, inputs.main_job(folder / "in", folder / name, models, *more)).stored_bytes / 96
        for name, more in (("usual", []), ("compact", COMPACT))
    )
    with tarfile.open(folder / "compact/00000.tar") as tar:
        tokens = [json.load(tar.extractfile(m))["attention_mask_length"] for m in tar if m.name.endswith("json")]
    print(f"  {usual / 1000:.1f} kB and {compact / 1000:.1f} kB a sample of {sum(tokens) / len(tokens):g} tokens")
    holds = judge("times smaller", [usual / compact], least=7)

    as_q8 = [setting.replace("float16", "q8") for setting in COMPACT]
    layouts = {"tars of .pth": [], "tars of .npy": [AS_NPY], "Parquet": ["output.type=parquet"]}
    for name, more in layouts.items():
        size = in_child(run_job, inputs.main_job(folder / "in", folder / name, models, *as_q8, *more)).stored_bytes / 96
        print(f"  {size / 1000:.1f} kB a sample with q8, in {name}")
        holds &= judge(f"times smaller with q8, in {name}", [usual / size], least=12 if more else 0)

    def text_rate(*more: str) -> float:
        (folder / "text.toml").write_text(f"[encoders.clip]\ntype = 'text'\nmodel = '{models['clip']}'\n")
        outcome = in_child(
            run_job, [folder / "text.toml", "--input", folder / "in", "--output", folder / "text", *more]
        )
        return outcome.written / outcome.seconds

    trim = inputs.settings(*COMPACT[:2])
    compare(
        "the text encoder alone, trimmed and not", *alternate(lambda: text_rate(*trim), text_rate, rounds=3), least=0
    )

    inputs.write_shards(folder / "few", 1, 12)
    for name in ("false", "true"):
        in_child(run_job, inputs.main_job(folder / "few", folder / name, full_size, f"input.fast_decode={name}"))
    exact, fast = (inputs.stacked(folder / name / "00000.tar") for name in ("false", "true"))
    for name in (plain.F16, plain.F8):
        judge(f"% of {name} that fast decoding changes", [100 * (exact[name] != fast[name]).float().mean().item()])
    return holds
