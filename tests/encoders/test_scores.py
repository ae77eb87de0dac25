import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from support import models, videos
from support.commands import cli, sets
from support.encoding import TEXTS, close, encoded, images, refusal, stored

from shardencode.demo.untrained import write_clip_tokenizer

LABELS = {0: "tabby, tabby cat", 1: "crane", 2: "Crane, bird", 3: "NSFW"}


@pytest.mark.parametrize("write", [models.clip, models.siglip])
def test_similarity_is_the_librarys_cosine(tmp_path, write):
    folder = write(tmp_path / "model")
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(TEXTS, padding="max_length", max_length=length, return_tensors="pt").input_ids
    theirs = model(ids, **transformers.AutoImageProcessor.from_pretrained(folder)(images(), return_tensors="pt"))
    cosines = (theirs.logits_per_image.diagonal() - getattr(model, "logit_bias", 0)) / model.logit_scale.exp()
    close(encoded(tmp_path, ["score"], type="similarity", model=folder)["score"], cosines, 1e-3)


def of_pictures(folder, **settings):
    torch.manual_seed(0)
    config = transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4, initializer_range=0.5, **settings)
    model = transformers.ConvNextForImageClassification(config)
    return models.save(model, folder, transformers.ConvNextImageProcessor(size={"shortest_edge": 64}))


def of_text(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **models.TEXT | settings, initializer_range=0.5)
    write_clip_tokenizer(folder)
    return models.save(transformers.AutoModelForSequenceClassification.from_config(config), folder)


def piped(task, folder, inputs, label):
    results = transformers.pipeline(task, str(folder))(inputs, top_k=9)
    return torch.tensor([next(each["score"] for each in own if each["label"] == label) for own in results])


@pytest.mark.parametrize(
    ("settings", "label", "name"),
    [
        ({"id2label": LABELS}, "tabby cat", LABELS[0]),
        ({"id2label": LABELS, "problem_type": "multi_label_classification"}, "nsfw", "NSFW"),
        ({"num_labels": 2}, 1, "LABEL_1"),
    ],
)
def test_a_classifier_of_pictures_gives_the_pipelines_value(tmp_path, settings, label, name):
    folder = of_pictures(tmp_path / "model", **settings)
    ours = encoded(tmp_path, ["score"], type="classifier", model=folder, label=label)["score"]
    close(ours, piped("image-classification", folder, images(), name), 1e-5)
    assert ours.std() > 1e-3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bert", {}), ("bert", {"problem_type": "regression"}), ("llama", {"pad_token_id": None})],
)
def test_a_classifier_of_text_gives_the_pipelines_value(tmp_path, kind, settings):
    folder = of_text(tmp_path / "model", kind, num_labels=1, **settings)
    ours = encoded(tmp_path, ["score"], type="classifier", model=folder, caption=True)["score"]
    close(ours, piped("text-classification", folder, TEXTS, "LABEL_0"))
    assert ours.std() > 1e-3


def test_a_clips_score_is_the_mean_of_its_frames(tmp_path):
    clip = videos.video("scored.mkv", 0.1, options="-c:v ffv1", size="64x64", filters="format=bgr0")
    Path("in").mkdir()
    Path(shutil.copy(clip, "in")).with_suffix(".txt").write_text("waves")
    for at, frame in enumerate(videos.shown(clip, None, (64, 64))):
        Image.fromarray(frame).save(f"in/z{at}.png")
        Path(f"in/z{at}.txt").write_text("waves")
    Path("job.toml").write_text('input = {type = "folder", frames = 3}\nrun.workers = 0')
    fit = sets(encoders__fit__type="similarity", encoders__fit__model=models.clip(tmp_path / "clip"))
    pictures = of_pictures(tmp_path / "pictures", num_labels=1)
    good = sets(encoders__good__type="classifier", encoders__good__model=pictures)
    cli("run", "job.toml", "--input", "in", "--output", "out", *fit, *good)
    for scores in (stored()["fit.score"], stored()["good.score"]):
        assert len(scores) == 4 and scores.std() > 1e-4
        close(scores[0], scores[1:].mean())


def test_what_cannot_give_a_score_is_refused(tmp_path):
    pictures, backbone = of_pictures(tmp_path / "pictures", id2label=LABELS), models.dinov2(tmp_path / "backbone")
    for settings, words in [
        ({"model": pictures}, "label is not set. Its labels are tabby"),
        ({"model": pictures, "label": "taby"}, "Did you mean tabby?"),
        ({"model": pictures, "label": "CRANE"}, "Give a number: 1 for crane, 2 for Crane, bird"),
        ({"model": pictures, "caption": True}, "classifies pictures"),
        ({"model": of_text(tmp_path / "text", "bert")}, "Set encoders.e.caption = true"),
        ({"model": backbone}, "has no head"),
    ]:
        assert words in refusal(tmp_path, ["score"], type="classifier", **settings)
    write_clip_tokenizer(backbone)
    assert "both towers" in refusal(tmp_path, ["score"], type="similarity", model=backbone)
