"""Tensors on the meta device have no values, so an encoder that would wait for one raises."""

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.data import flat_png
from support.encoding import job

from shardencode.cli.arguments import job_of
from shardencode.cli.parser import parse
from shardencode.ledger.plan import Range
from shardencode.planning.setup import set_up_dry_run
from shardencode.sample import Record, Sample

pytestmark = pytest.mark.slow


def shape_on_meta(tmp_path, output, **settings):
    built = job_of(parse(["run", *map(str, job(tmp_path, [output], model="model", **settings))]))
    facts, meta = set_up_dry_run(built, Range()).encoders["e"], torch.device("meta")
    encoder, decoding = facts.settings.load(facts, meta), built.source.decoding(built.run)
    records = [Record(str(n), {"image": flat_png(n), "txt": b"a word\n" * n}) for n in range(1, 4)]
    prepared = [encoder.prepare(Sample(record, decoding)) for record in records]
    batch = {name: [each[name] for each in prepared] for name in prepared[0]}
    batch |= {k: torch.tensor(np.stack(v), device=meta) for k, v in batch.items() if isinstance(v[0], np.ndarray)}
    with torch.inference_mode():
        return tuple(encoder.encode(batch)[output].shape)


def small(kind, **config):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **models.TEXT, **config))


@pytest.mark.parametrize(
    ("build", "keys", "shape"),
    [
        (models.qwen_vl, {"trim": True, "prefix": "of", "drop_tokens": 3}, (3, 32, 32)),
        (lambda: small("gemma3_text", num_key_value_heads=2, head_dim=8), {"layer": [1, 2]}, (3, 40, 64)),
        (lambda: small("bert"), {"all_captions": True}, (3, 3, 40, 32)),
    ],
)
def test_a_text_encoder_does_not_wait(tmp_path, build, keys, shape):
    models.save(build(), "model")
    models.byte_tokenizer("model")
    assert shape_on_meta(tmp_path, "states", type="text", max_length=40, **keys) == shape


def test_a_sentence_encoder_does_not_wait(tmp_path):
    from sentence_transformers import SentenceTransformer

    models.save(small("bert"), "bert")
    models.byte_tokenizer("bert")
    SentenceTransformer("bert", device="cpu").save("model", create_model_card=False)
    assert shape_on_meta(tmp_path, "pooled", type="sentence") == (3, 32)


@pytest.mark.parametrize(("kind", "shape"), [("AutoencoderDC", (3, 4, 8, 8)), ("AutoencoderKLWan", (3, 4, 1, 8, 8))])
def test_a_vae_does_not_wait(tmp_path, kind, shape):
    models.random_vae(kind).save_pretrained("model")
    assert shape_on_meta(tmp_path, "mean", type="vae", resolution=16) == shape
