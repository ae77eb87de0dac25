"""An instruction that is computed once, against transformers' pass over the whole text."""

import json

import pytest
import torch
import transformers
from support import models
from support.encoding import TEXTS, close, encoded

pytestmark = pytest.mark.slow

PREFIX = "Describe this picture in detail: "
LENGTH = 48


def save(kind, **more):
    torch.manual_seed(0)
    more |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    config = None if kind == "qwen2_5_vl" else transformers.AutoConfig.for_model(kind, **models.TEXT, **more)
    models.save(transformers.AutoModel.from_config(config) if config else models.qwen_vl(), "model")
    return models.byte_tokenizer("model")


def theirs(tokenizer, dropped, dtype=torch.float32, prefix=PREFIX):
    texts = [prefix + caption for caption in TEXTS]
    tokens = tokenizer(texts, padding="max_length", max_length=LENGTH + dropped, truncation=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained("model", dtype=dtype, attn_implementation="eager")
    return model(**tokens).last_hidden_state.detach().float(), tokens.attention_mask[:, dropped:, None]


def ours(tmp_path, prefix=PREFIX, **keys):
    keys |= {"type": "text", "model": "model", "max_length": LENGTH, "prefix": json.dumps(prefix)}
    return encoded(tmp_path, ["states"], "--batch-size", 4, **keys)["states"]


@pytest.fixture
def computed(monkeypatch):
    """The shape of each batch of tokens that a model was given."""
    shapes, embed = [], torch.nn.functional.embedding
    monkeypatch.setattr(
        "torch.nn.functional.embedding", lambda ids, *rest: shapes.append(ids.shape) or embed(ids, *rest)
    )
    return shapes


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "llama", "qwen2", "qwen3", "qwen2_5_vl"])
def test_dropped_rows_are_computed_once(tmp_path, computed, kind):
    save(kind)
    states = ours(tmp_path, drop_tokens=len(PREFIX), trim=True)
    assert computed[0] == (1, len(PREFIX)) and max(width for _, width in computed) <= LENGTH
    assert sum(rows for rows, _ in computed[1:]) == len(TEXTS) + 1  # With the empty prompt.
    expected, mask = theirs(transformers.AutoTokenizer.from_pretrained("model"), len(PREFIX))
    close(states, (expected[:, len(PREFIX) :] * mask)[:, : states.shape[1]])


def test_sanas_rows_are_the_start_token_and_the_last_ones(tmp_path, computed):
    tokenizer, rows = save("gemma2"), [0, *range(1 - LENGTH, 0)]
    states = ours(tmp_path, drop_prefix=True)
    assert computed == [(1, LENGTH), (1, len(PREFIX)), (4, LENGTH - 1), (2, LENGTH - 1)]
    exact, library = (
        theirs(tokenizer, len(PREFIX) - 1, dtype)[0][:, rows] for dtype in (torch.float32, torch.bfloat16)
    )
    close(states, exact)
    assert 0 < (ours(tmp_path, drop_prefix=True, precision="bf16") - exact).norm() <= 1.25 * (library - exact).norm()


def test_a_caption_that_joins_the_prefixs_last_token_is_computed_whole(tmp_path, computed):
    tokenizer, dropped = save("llama"), len(PREFIX) + 1
    tokenizer.add_tokens([f": {TEXTS[0][:4]}"])
    tokenizer.save_pretrained("model")
    states = ours(tmp_path, drop_tokens=dropped)
    assert (4, dropped + LENGTH) in computed
    close(states, theirs(tokenizer, dropped)[0][:, dropped:])


def test_a_model_with_a_short_window_computes_it_each_time(tmp_path):
    expected, _ = theirs(save("gemma2", sliding_window=20), len(PREFIX))
    close(ours(tmp_path, drop_tokens=len(PREFIX)), expected[:, len(PREFIX) :])
