import importlib.util

import pytest
import torch
import transformers
from support import models
from support.commands import cli
from support.data import GOLDEN
from support.downloads import download_from
from support.encoding import IN_PROCESS, NAMES, job
from support.hub import model_handler
from support.servers import http_server

import shardencode

pytestmark = pytest.mark.slow


def test_a_model_of_another_kind_is_named_before_the_run(tmp_path):
    model = models.t5(tmp_path / "model")
    assert "is a t5 model" in cli("run", *job(tmp_path, ["pooled"], type="image", model=model), code=2).err
    config = models.vae(tmp_path / "vae") / "config.json"
    config.write_text(config.read_text().replace("AutoencoderKL", "VQModel"))
    assert "is a VQModel" in cli("run", *job(tmp_path, ["mean"], type="vae", model=config.parent), code=2).err


def test_a_model_too_large_for_the_device_is_not_called_damaged(tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    arguments = job(tmp_path, ["states"], type="text", model=GOLDEN / "models/clip")
    monkeypatch.setattr(transformers.PreTrainedModel, "to", too_large)
    assert "the model of encoders.e does not fit on cpu" in cli("run", *arguments, code=1).err


@pytest.mark.parametrize("revision", [{}, {"revision": "v1"}])
def test_after_prepare_nothing_needs_the_hub(tmp_path, monkeypatch, revision):
    arguments = job(tmp_path, ["pooled"], type="image", model="me/clip", **revision)
    with http_server(model_handler(models.clip(tmp_path / "published"))) as url:
        download_from(url, monkeypatch)
        without_device = [word for word in arguments if word not in ("--device", "cpu")]
        cli("prepare", *without_device)
    for more in (["--skip-upload"], []):
        cli("run", *arguments, *IN_PROCESS, *more)
    assert len(shardencode.Dataset("out")) == len(NAMES)


@pytest.mark.parametrize("status", [403, 404])
def test_a_refused_download_is_not_blamed_on_the_network(tmp_path, monkeypatch, status):
    arguments = job(tmp_path, ["pooled"], type="image", model="me/clip")
    with http_server(model_handler(models.clip(tmp_path / "published"), status)) as url:
        download_from(url, monkeypatch)
        log = cli("run", *arguments, code=1).err
    assert f"the Hub answered {status}" in log and "HF_TOKEN" in log


def test_a_tensor_that_a_checkpoint_lacks_is_not_made_up(tmp_path):
    arguments = job(tmp_path, ["projected"], type="text", model=GOLDEN / "models/clip")
    assert "lacks the tensors text_projection.weight" in cli("run", *arguments, code=2).err


@pytest.mark.parametrize(("kind", "extra"), [("timm", "timm"), ("open_clip", "open-clip"), ("vae", "diffusers")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, kind, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    arguments = job(tmp_path, ["mean" if kind == "vae" else "pooled"], type=kind, model="a/b")
    assert f"pip install '.[{extra}]'" in cli("prepare", *arguments[:5], *arguments[7:], code=2).err
