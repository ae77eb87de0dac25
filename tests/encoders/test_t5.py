"""The tuned T5, against transformers' own."""

import pytest
import torch
import transformers
from support import models
from support.encoding import close, encoded

from shardencode.encoders import text
from shardencode.encoders.t5 import tune_t5

pytestmark = pytest.mark.slow


def random_t5(kind="t5", feed_forward="gated-gelu"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 514, "d_model": 32, "d_kv": 8, "d_ff": 128, "num_layers": 3, "num_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, feed_forward_proj=feed_forward)
    model = transformers.AutoModelForTextEncoding.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "layer_norm" in name:
            weight.uniform_(0.5, 1.5)
    return model


def errors(tmp_path, precision, dtype):
    """The distances from fp32 of our states, and of the library's in that type."""
    keys = {"type": "text", "model": "model", "max_length": 40, "attention_mask": False, "precision": precision}
    ours = encoded(tmp_path, ["states", "ids"], **keys)
    loaded = (transformers.T5EncoderModel.from_pretrained("model", dtype=each) for each in (torch.float32, dtype))
    exact, theirs = (model(ours["ids"]).last_hidden_state.detach() for model in loaded)
    return [float((states - exact).norm() / exact.norm()) for states in (ours["states"], theirs)]


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5"])
def test_in_fp32_it_gives_the_librarys_states_without_the_spelt_out_operations(kind):
    model, ids = random_t5(kind), torch.randint(514, (3, 20))
    theirs = model(ids).last_hidden_state
    with torch.profiler.profile() as profile:
        close(tune_t5(model)(ids).last_hidden_state, theirs)
    ran = {event.name for event in profile.events()}
    assert {"aten::gelu", "aten::rms_norm"} <= ran and "aten::tanh" not in ran


@pytest.mark.parametrize("feed_forward", ["relu", "gated-gelu"])
def test_in_bf16_it_holds_its_weights_so_and_is_as_close_as_the_library(tmp_path, monkeypatch, feed_forward):
    models.text_model(tmp_path / "model", random_t5(feed_forward=feed_forward))
    loaded, load = [], text.load_text_model
    monkeypatch.setattr(text, "load_text_model", lambda *given: loaded.append(load(*given)) or loaded[-1])
    ours, theirs = errors(tmp_path, "bf16", torch.bfloat16)
    assert 0 < ours <= 1.25 * theirs
    assert {weight.dtype for weight in loaded[0].parameters()} == {torch.bfloat16}


def test_in_fp16_sums_past_its_range_stay_finite(tmp_path):
    model = random_t5()
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight *= 1e5  # As T5-XXL's, its results pass 65,504.
    models.text_model(tmp_path / "model", model)
    ours, theirs = errors(tmp_path, "fp16", torch.float16)
    assert 0 < ours <= 1.25 * theirs < 0.02
