import hashlib

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.commands import cli, sets
from support.comparing import CLIP_MEAN, CLIP_STD, CPU, close
from support.data import write_imagenet
from torch.nn import functional as F

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_imagenet_clip(tmp_path, out):
    import datasets

    images, first, second = (
        write_imagenet(tmp_path / "in"),
        models.clip(tmp_path / "a"),
        models.clip(tmp_path / "b", seed=1),
    )
    more = sets(encoders__b__type="image", encoders__b__model=second, encoders__b__fit="squash")
    more += sets(encoders__b__resample="aliased_bilinear", encoders__clip__model=first)
    cli("run", "imagenet_clip", "--input", "in", "--output", out, *more, *CPU)

    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    rows = datasets.concatenate_datasets([loaded[split] for split in ("train", "validation", "test")])
    types = ["string", "int32", "string", "list<item: float>", "int32", "timestamp[ns]"]
    names = ["image_id", "label", "clip_model", "clip_features", "vector_dim", "timestamp"]
    assert {field.name: str(field.type) for field in rows.features.arrow_schema} == dict(zip(names, types, strict=True))
    assert rows["image_id"] == [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
    assert rows["label"] == [100, 101, 102, 103, 104, -1] and len(set(rows["timestamp"])) == 1
    assert set(zip(rows["clip_model"], rows["vector_dim"], strict=True)) == {(str(first), 24)}
    pixels = transformers.AutoImageProcessor.from_pretrained(first)(images, return_tensors="pt")
    close(
        rows["clip_features"],
        F.normalize(transformers.CLIPModel.from_pretrained(first).get_image_features(**pixels).pooler_output),
    )

    squashed = F.interpolate(torch.tensor(np.array(images[5])).permute(2, 0, 1)[None] / 255, (64, 64), mode="bilinear")
    squashed = (squashed - torch.tensor(CLIP_MEAN)[:, None, None]) / torch.tensor(CLIP_STD)[:, None, None]
    theirs = transformers.CLIPModel.from_pretrained(second).get_image_features(squashed).pooler_output
    close(
        datasets.load_dataset(str(out / "b"), split="test", cache_dir=str(tmp_path / "cache"))["clip_features"], theirs
    )
