import numpy as np
import pytest
import torch
from support import models
from support.commands import sets
from support.data import GOLDEN, MODELS, flat_png
from support.encoding import encoded, job

from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.pipeline.events import Batch
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.stages.encoding import Encoding
from shardencode.pipeline.stages.preparing import Preparer, SameAs
from shardencode.planning.setup import set_up_dry_run
from shardencode.sample import Record


@pytest.mark.slow
def test_compiling_keeps_the_values_and_one_shape(tmp_path):
    common = {"type": "vq", "model": GOLDEN / "models/paella", "resolution": 32, "batch_size": 4}
    eager = encoded(tmp_path, ["codes"], **common)["codes"]
    torch._dynamo.utils.counters.clear()
    compiled = encoded(tmp_path, ["codes"], *sets(run__compile=True), **common)["codes"]
    assert (compiled == eager).float().mean() >= 0.99 and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


class Meta(Device):
    """Tensors without data: a host tensor among them, or a wait for a value, raises."""

    def copy_out(self, tensors):
        assert all(tensor.is_meta for tensor in tensors.values())
        return tensors, float


def on_meta(arguments, image="png"):
    built = job_of(parse(["run", *map(str, arguments), "--skip-upload"]))
    setup = set_up_dry_run(built, Range())
    encode = Encoding(setup, Meta(torch.device("meta")), lambda: None)
    samples, _ = Preparer(setup, encode.encoders)(
        [Record(str(n), {image: flat_png(n), "txt": b"word " * n}) for n in range(3)]
    )
    inputs = {}
    for column, first in samples[0].inputs.items():
        values = [sample.inputs[column] for sample in samples]
        is_array = isinstance(first, np.ndarray)
        inputs[column] = (
            first if isinstance(first, SameAs) else torch.from_numpy(np.stack(values)) if is_array else values
        )
    (batch,) = encode(Batch(list("012"), [], 0, inputs))
    return inputs, {name: tuple(tensor.shape) for name, tensor in batch.outputs.items()}


@pytest.mark.parametrize("trim", [False, True])
def test_the_main_job_never_waits_for_the_device_and_resizes_once(trim):
    more = sets(encoders__f16__model=GOLDEN / "attention/vqgan", encoders__clip__trim=trim)
    inputs, shapes = on_meta(["coyo", "--input", GOLDEN / "input", *MODELS, *more])
    states = (3, 8 if trim else 77, 32)
    assert shapes == {"f16.codes": (3, 256), "f8.codes": (3, 1024), "clip.states": states, "clip.length": (3,)}
    assert inputs["f8", None] == SameAs(("f16", None))


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2", "vit", "vae"])
def test_image_encoders_never_wait_for_the_device(tmp_path, family):
    if family == "vae":
        models.sdxl(tmp_path / "model")
        arguments = job(tmp_path, ["mean"], type="vae", model="model", subfolder="vae")
    else:
        arguments = job(tmp_path, ["grid"], type="image", model=getattr(models, family)(tmp_path / "model"))
    (shape,) = on_meta(arguments, "image")[1].values()
    assert len(shape) == 4 and shape[0] == 3


@pytest.mark.parametrize("family", ["t5", "gemma", "llama"])
def test_text_encoders_with_a_mask_never_wait_for_the_device(tmp_path, family):
    model = getattr(models, family)(tmp_path / "model")
    assert on_meta(job(tmp_path, ["states"], type="text", model=model))[1]["e.states"] == (3, 77, 32)
