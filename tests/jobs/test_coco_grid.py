import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.commands import cli, sets
from support.comparing import CLIP_MEAN, CLIP_STD, CPU, close
from support.data import data_files, write_pictures

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def coco(tmp_path, mean, deviation, **settings):
    """The stored vector and grid of one picture, and its pixels."""
    write_pictures(tmp_path / "root", ["val/a.jpg", "val/b.jpg"])
    images = [{"file_path": "val/a.jpg", "id": 391895}, {"filepath": "val", "filename": "b.jpg", "cocoid": 7}]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images}))
    more = sets(input__root="root", **{f"encoders__grid__{key}": value for key, value in settings.items()})
    cli("run", "coco_grid", "--input", "coco.json", "--output", "out", *more, *CPU)
    assert list(data_files(tmp_path / "out")) == ["att/391895.npz", "att/7.npz", "fc/391895.npy", "fc/7.npy"]
    vector, grid = np.load("out/fc/7.npy"), np.load("out/att/7.npz")["feat"]
    assert vector.dtype == grid.dtype == np.float32 and grid.shape[:2] == (14, 14)
    pixels = np.array(Image.open("root/val/b.jpg").resize((448, 448), Image.Resampling.BICUBIC)) / 255
    return vector, grid.reshape(196, -1), torch.tensor((pixels - mean) / deviation).float().permute(2, 0, 1)[None]


@pytest.mark.parametrize("positions", ["interpolate", "zeros"])
def test_coco_grid_with_clip(tmp_path, positions):
    folder = models.clip(tmp_path / "clip", size=224, patch=32)
    vector, grid, pixels = coco(tmp_path, CLIP_MEAN, CLIP_STD, model=folder, position_embeddings=positions)
    tower = transformers.CLIPModel.from_pretrained(folder).vision_model
    tower.embeddings.position_embedding.weight *= positions != "zeros"
    tokens = tower(pixels, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states[-1][0]
    close(vector, tokens[0])
    close(grid, tokens[1:])


def test_coco_grid_with_a_resnet(tmp_path):
    visual = models.open_clip_model(tmp_path / "rn", {"layers": [1, 1, 1, 1], "width": 8, "head_width": 64}).visual
    vector, grid, pixels = coco(tmp_path, CLIP_MEAN, CLIP_STD, model="rn", type="open_clip")
    from timm.layers import resample_abs_pos_embed

    positions = resample_abs_pos_embed(visual.attnpool.positional_embedding[None], [14, 14])[0]
    visual.attnpool.positional_embedding = torch.nn.Parameter(positions)
    seen = []
    visual.layer4.register_forward_hook(lambda _, __, output: seen.append(output))
    close(vector, visual(pixels)[0])
    close(grid, seen[0][0].flatten(1).T)


def test_coco_grid_with_timm(tmp_path):
    import timm

    small = {"embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 5}
    models.timm_model(tmp_path / "vit", "vit_base_patch32_224.augreg_in21k", **small)
    vector, grid, pixels = coco(tmp_path, 0.5, 0.5, model="vit", type="timm")
    large = timm.create_model(f"local-dir:{tmp_path}/vit", pretrained=True, img_size=448).eval()
    tokens = large.blocks(large._pos_embed(large.patch_embed(pixels)))[0]
    close(vector, tokens[0])
    close(grid, tokens[1:])
