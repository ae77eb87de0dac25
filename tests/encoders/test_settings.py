import shutil

import pytest
import torch
from support import models
from support.commands import cli
from support.data import GOLDEN, receipts
from support.encoding import close, encoded, job

from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.planning.setup import set_up_dry_run

pytestmark = pytest.mark.slow


def test_the_models_own_value_is_the_same_recipe_set_or_not(tmp_path):
    common = {"type": "image", "model": models.clip(tmp_path / "model")}
    assert "under the model's patch" in cli("run", *job(tmp_path, ["pooled"], resolution=8, **common), code=2).err
    cli("run", *job(tmp_path, ["pooled"], **common))
    assert "Nothing to encode" in cli("run", *job(tmp_path, ["pooled"], resolution=64, fit="crop", **common)).out
    cli("run", *job(tmp_path, ["pooled"], "small", resolution=32, **common))
    log = cli("run", *job(tmp_path, ["pooled"], "small", **common), code=2).err
    assert "encoders.e.resolution = 32, and this run has 64" in log


@pytest.mark.parametrize(
    ("kind", "model", "output", "on_gpu"),
    [
        ("vq", lambda _: GOLDEN / "models/paella", "codes", "fp16"),
        ("text", models.t5, "states", "tf32"),
        ("text", models.gemma, "states", "fp16"),
        ("text", models.gemma_3, "states", "bf16"),
        ("image", models.clip, "pooled", "fp16"),
        ("vae", models.vae, "mean", "tf32"),
    ],
)
def test_auto_precision_keeps_its_meaning(tmp_path, kind, model, output, on_gpu):
    """Recipes store "auto". A release that read it otherwise would mix precisions in a half-finished output."""
    arguments = job(tmp_path, [output], type=kind, model=model(tmp_path / "model"))
    built = job_of(parse(["run", *map(str, arguments), "--skip-upload"]))
    facts = set_up_dry_run(built, Range()).encoders["e"]
    assert [facts.precision_on(device) for device in ("cpu", "cuda")] == ["fp32", on_gpu]


@pytest.mark.parametrize(("precision", "used"), [("auto", "fp32"), ("bf16", "bf16")])
def test_a_receipt_names_the_precision_used(tmp_path, precision, used):
    encoded(tmp_path, ["pooled"], type="image", model=models.clip(tmp_path / "model"), precision=precision)
    assert [receipt["precision"] for receipt in receipts(tmp_path / "out")] == [{"e": used}]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_lower_precision_is_close_and_stored_as_float32(tmp_path, precision):
    common = {"type": "image", "model": models.clip(tmp_path / "model"), "normalize": True}
    full, low = (encoded(tmp_path, ["pooled"], precision=p, **common)["pooled"] for p in ("fp32", precision))
    close(low, full, 0.03)
    assert not low.equal(full)


def test_latents_that_overflow_are_not_stored_as_codes(tmp_path):
    model = shutil.copytree(GOLDEN / "models/vqgan", tmp_path / "model")
    weights = torch.load(model / "pytorch_model.bin")
    weights["quant_conv.bias"] += 1e6
    torch.save(weights, model / "pytorch_model.bin")
    arguments = job(tmp_path, ["codes"], type="vq", model=model, precision="fp16", resolution=16, dtype="int16")
    assert "e.codes is not finite" in cli("run", *arguments, code=1).err
