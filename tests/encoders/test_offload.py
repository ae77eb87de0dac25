"""The decision as logic, and accelerate's hooks with the CPU as the card."""

import pytest
import torch
import transformers
from support import models
from support.commands import cli
from support.encoding import IN_PROCESS, encoded, job

from shardencode.encoders import offload
from shardencode.encoders.offload import layers_that_fit, onto_device

pytestmark = pytest.mark.slow

GB = 10**9
# The bytes of each layer and of the whole, in bf16.
T5_XXL = ([385_900_000] * 24, 9_525_000_000)
QWEN = ([466_100_000] * 28, 14_141_000_000)


@pytest.mark.parametrize(
    ("model", "free", "capacity", "kept"),
    [
        (T5_XXL, 23 * GB, 24 * GB, 24),
        (QWEN, 23 * GB, 24 * GB, 28),
        (T5_XXL, 11 * GB, 12 * GB, 11),  # 0.26 + 12 x 0.386 GB, and 6 GB for batches.
        (QWEN, 11 * GB, 12 * GB, 7),  # 1.09 + 8 x 0.466 GB.
        (T5_XXL, 9 * GB, 24 * GB, 6),  # Another encoder has taken its share.
        (T5_XXL, 7 * GB, 8 * GB, 6),  # Half of a small card is for batches.
        (QWEN, 1 * GB, 12 * GB, 0),
        (([], 20 * GB), 11 * GB, 12 * GB, 0),
    ],
)
def test_as_many_layers_stay_as_leave_room_for_batches(model, free, capacity, kept):
    assert layers_that_fit(*model, free, capacity) == kept


def sentence(folder):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(models.llama(folder.with_name("llama"))), device="cpu").save(
        str(folder), create_model_card=False
    )


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (models.t5, {"type": "text", "max_length": 40, "precision": "bf16", "layer": -2}),
        (models.gemma, {"type": "text", "max_length": 40, "prefix": "A picture of", "drop_tokens": 6}),
        (models.clip, {"type": "image"}),
        (lambda to: models.timm_model(to, "test_vit"), {"type": "timm"}),
        (lambda to: models.open_clip_model(to, {"layers": 2, "width": 64, "patch_size": 32}), {"type": "open_clip"}),
        (sentence, {"type": "sentence"}),
    ],
)
def test_offloading_changes_neither_a_value_nor_the_recipe(tmp_path, caplog, build, keys):
    build(tmp_path / "model")
    out = "states" if keys["type"] == "text" else "pooled"
    whole = encoded(tmp_path, [out], model="model", **keys)[out]
    assert "host memory" not in caplog.text
    assert encoded(tmp_path, [out], model="model", offload=True, **keys)[out].equal(whole)
    assert "host memory" in caplog.text
    assert "Nothing to encode" in cli("run", *job(tmp_path, [out], model="model", offload=False, **keys)).out


def test_auto_passes_the_layers_that_do_not_fit_through_one_at_a_time(monkeypatch):
    model = transformers.LlamaModel(transformers.LlamaConfig(**models.TEXT | {"num_hidden_layers": 5})).eval()
    ids, present = torch.randint(514, (2, 9)), []
    expected, layer = model(ids).last_hidden_state, sum(weight.nbytes for weight in model.layers[0].parameters())
    whole = sum(weight.nbytes for weight in model.parameters())
    monkeypatch.setattr(offload, "_card", lambda _: (offload.BATCH_BYTES + whole - 2 * layer, 80 * GB))
    onto_device(model, torch.device("cpu"), "auto", "the model")
    for each in model.layers:
        each.mlp.register_forward_hook(
            lambda *_: present.append([n for n, own in enumerate(model.layers) if not own.mlp.up_proj.weight.is_meta])
        )
    with torch.inference_mode():
        assert model(ids).last_hidden_state.equal(expected)
    assert present == [[0, 1], [0, 1], [0, 1, 2], [0, 1, 3], [0, 1, 4]]


@pytest.mark.parametrize(("precision", "each"), [("auto", 4), ("bf16", 2)])
def test_a_dry_run_on_a_cpu_calculates_what_the_weights_take(tmp_path, precision, each):
    keys = {"type": "text", "model": models.t5(tmp_path / "model"), "max_length": 8, "precision": precision}
    weights = transformers.T5EncoderModel.from_pretrained("model").num_parameters()
    report = cli("run", *job(tmp_path, ["states"], **keys), *IN_PROCESS, "--skip-upload").out
    assert f"GPU memory {weights * each / 1000:.3g} kB for the weights, calculated" in report
