import json
import shutil

import pytest
import torch
import transformers
from support import models
from support.commands import cli
from support.encoding import close, encoded, images, job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2", "vit"])
def test_image_features_are_the_librarys_whatever_the_batch(tmp_path, family):
    folder = getattr(models, family)(tmp_path / "model")
    ours = encoded(tmp_path, ["pooled", "grid", "tokens"], "--batch-size", 4, type="image", model=folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images(), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(folder)
    theirs = model.get_image_features(**pixels) if family in ("clip", "siglip") else model(**pixels)
    close(ours["pooled"], theirs.last_hidden_state[:, 0] if family == "vit" else theirs.pooler_output)
    close(ours["tokens"], theirs.last_hidden_state)
    close(ours["grid"].flatten(1, 2), theirs.last_hidden_state[:, family != "siglip" :])


@pytest.mark.parametrize("side", [56, 84])
def test_a_job_that_sets_fit_gets_the_whole_square(tmp_path, side):
    keys = {"type": "image", "model": models.dinov2(tmp_path / "model"), "resolution": side}
    whole = transformers.AutoImageProcessor.from_pretrained("model", size={"shortest_edge": side}, crop_size=side)
    theirs = transformers.AutoModel.from_pretrained("model")(**whole(images(), return_tensors="pt"))
    close(encoded(tmp_path, ["tokens"], fit="crop", **keys)["tokens"], theirs.last_hidden_state)
    assert "short_side" in cli("run", *job(tmp_path, ["tokens"], **keys), code=2).err


def test_timm_and_open_clip_use_their_own_preprocessing(tmp_path):
    import open_clip
    import timm

    resnet = models.timm_model(tmp_path / "timm", "resnet10t")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    features = resnet.forward_features(torch.stack(list(map(transform, images()))))
    ours = encoded(tmp_path, ["pooled", "grid"], type="timm", model="timm")
    close(ours["pooled"], features.mean((2, 3)))
    close(ours["grid"], features.permute(0, 2, 3, 1))

    clip = models.open_clip_model(tmp_path / "vit", {"layers": 2, "width": 64, "patch_size": 32})
    pixels = torch.stack(list(map(open_clip.image_transform(224, is_train=False), images())))
    ours = encoded(tmp_path, ["pooled"], type="open_clip", model="vit", normalize=True)
    close(ours["pooled"], clip.encode_image(pixels, normalize=True))


SIGLIP = "google/siglip-base-patch16-224"


@pytest.mark.hub
def test_with_siglip_photographs_retrieve_their_captions(tmp_path, monkeypatch):
    pictures = encoded(tmp_path, ["pooled"], type="image", model=SIGLIP, normalize=True)["pooled"]
    texts = encoded(tmp_path, ["pooled"], type="text", model=SIGLIP, normalize=True)["pooled"]
    assert (pictures @ texts.T).argmax(1).tolist() == (pictures @ texts.T).argmax(0).tolist() == list(range(6))

    # A pinned model needs no Hub, and the same files in a folder are the same recipe.
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: pytest.fail("the Hub was asked"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    revision = json.loads((tmp_path / "out/_shardencode/manifest.json").read_text())["models"]["encoders.e.model"][
        "revision"
    ]
    folder = hf_hub_download(SIGLIP, "config.json", revision=revision).removesuffix("/config.json")
    for model in (SIGLIP, shutil.copytree(folder, tmp_path / "copy")):
        assert (
            "Nothing to encode" in cli("run", *job(tmp_path, ["pooled"], type="text", model=model, normalize=True)).out
        )
