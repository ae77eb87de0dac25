"""The kernels compile for the A100 and the H100 at the shipped jobs' shapes. This needs no GPU."""

import itertools
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")

POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}


def source_of(kernel, arguments, constants):
    """As a launch specialises it: None is a constant, and pointers and multiples of 16 are known to be aligned."""
    types, constants, aligned = {}, dict(constants), {}
    for at, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if value is None:
            constants[name] = None
        elif isinstance(value, torch.Tensor):
            types[name] = POINTERS[value.dtype]
        else:
            types[name] = "fp32" if isinstance(value, float) else "i32"
        if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0):
            aligned[(at,)] = [["tt.divisibility", 16]]
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    return triton.compiler.ASTSource(kernel, signature, constants, aligned)


@pytest.fixture(scope="module")
def traces():
    from benchmarks.tracing import trace_vae, trace_vq

    return [trace_vq("vqgan"), trace_vq("paella"), *map(trace_vae, ["flux", "qwen_image", "sana"])]


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_none_spills(tmp_path, traces, architecture):
    main, vaes = ([step.launch for step in itertools.chain(*part) if step.launch] for part in (traces[:2], traces[2:]))
    # The VAEs add bf16, and of each kernel the widest launch is the likeliest to spill.
    widest = {(each[0].__name__, each[2].get("SILU")): each for each in sorted(vaes, key=lambda each: each[2]["C"])}
    sources = (source_of(*launch) for launch in [*main, *widest.values()])
    target, names = triton.backends.compiler.GPUTarget("cuda", architecture, 32), set()
    for source in {source.hash(): source for source in sources}.values():
        (tmp_path / "cubin").write_bytes(triton.compile(source, target).asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "cubin"], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (source.name, source.constants, usage)
        names.add(source.name)
    assert names == {
        *("norm_moments", "norm_affine", "norm_apply", "add_and_pad", "norm_pixels"),
        *("pixel_statistics", "mix_depthwise", "nearest_code"),
    }


def test_nothing_is_cast_or_transposed_between_two_convolutions(traces):
    from benchmarks.traffic import conversions

    assert [conversions(steps) for steps in traces[:4]] == [[]] * 4
