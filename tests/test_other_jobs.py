"""Each shipped job against its own computation with the model's library, opened as its consumers open it."""

import hashlib
import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.commands import cli, sets, status
from support.data import ROOT, data_files, read_tar, write_imagenet, write_pictures
from torch.nn import functional as F

import shardencode

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
CPU = ["--device", "cpu"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def close(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=atol, rtol=0)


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


def test_siglip_gemma(tmp_path, out):
    write_pictures(tmp_path / "images", ["b.jpg", "a/c.PNG", "d.jpg"])
    (tmp_path / "images/bad.jpg").write_bytes(b"junk")
    captions = {"images/a/c.PNG": "a cat", "images/b.jpg": "very " * 200, "images/d.jpg": ""}
    (tmp_path / "tags.json").write_text(json.dumps({str(tmp_path / k): v for k, v in captions.items() if v}))
    siglip, gemma = models.siglip(tmp_path / "siglip"), models.gemma(tmp_path / "gemma")
    more = sets(
        input__captions="tags.json", input__shard_size=2, encoders__siglip__model=siglip, encoders__gemma__model=gemma
    )
    assert "1: missing caption" in cli("run", "siglip_gemma", "--input", "images/", "--output", out, *more, *CPU).out
    cli("export", out, "arrays")

    assert json.loads((tmp_path / "arrays/index.json").read_text()) == dict(zip(captions, range(3), strict=True))
    pools, states = (np.load(f"arrays/{name}.npy", mmap_mode="r") for name in ("siglip_pools", "gemma_embs"))
    assert (pools.shape, states.shape, pools.dtype, states.dtype) == ((3, 256, 32), (3, 300, 32), "float16", "float16")
    pixels = transformers.AutoImageProcessor.from_pretrained(siglip)(
        list(map(Image.open, captions)), return_tensors="pt"
    )
    patches = transformers.SiglipVisionModel.from_pretrained(siglip)(**pixels).last_hidden_state
    close(pools, F.adaptive_avg_pool1d(patches.permute(0, 2, 1), 256).permute(0, 2, 1), 4e-3)

    prefix = tomllib.loads((ROOT / "jobs/siglip_gemma.toml").read_text())["encoders"]["gemma"]["prefix"]
    assert hashlib.sha256(prefix.encode()).hexdigest().startswith("62b9ab89eebb0ac5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gemma)
    length = len(tokenizer.encode(prefix)) + 300 - 2
    texts = [prefix + caption for caption in captions.values()]
    tokens = tokenizer(texts, max_length=length, padding="max_length", truncation=True, return_tensors="pt")
    decoder = transformers.AutoModelForCausalLM.from_pretrained(gemma, attn_implementation="eager").get_decoder()
    close(states, decoder(**tokens).last_hidden_state[:, [0, *range(-299, 0)]], 4e-3)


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


def test_sdxl(tmp_path, out):
    pipeline, captions = models.sdxl(tmp_path / "model"), {"a": "a red door", "b": "night " * 30}
    write_pictures(tmp_path / "in", ["a.png", "b.png"])
    for name, caption in captions.items():
        (tmp_path / f"in/{name}.txt").write_text(caption)
    more = sets(encoders__vae__model="model", encoders__text__model="model", encoders__text_2__model="model")
    cli("run", "sdxl", "--input", "in", "--output", out, "--resolution", 32, *more, *CPU)

    from torchvision import transforms

    for sample, (name, caption) in zip(read_tar(out / "00000.tar").values(), captions.items(), strict=True):
        states, _, pooled, _ = pipeline.encode_prompt(caption, device="cpu", do_classifier_free_guidance=False)
        close(np.concatenate([sample["text_states.npy"], sample["text_states_2.npy"]], 1), states[0])
        close(sample["pooled.npy"], pooled[0])
        image = Image.open(f"in/{name}.png")
        resized = transforms.Resize(32, transforms.InterpolationMode.LANCZOS)(image)
        latents = pipeline.vae.encode(
            transforms.ToTensor()(transforms.CenterCrop(32)(resized))[None] * 2 - 1
        ).latent_dist
        close(sample["latent_mean.npy"], latents.mean[0])
        close(sample["latent_std.npy"], latents.std[0])
        assert sample["original_size.npy"].tolist() == [image.height, image.width] and sample["txt"].decode() == caption
        assert sample["crop_offset.npy"].tolist() == [round((resized.height - 32) / 2), 0]
    recorded = shardencode.Dataset(out).encoders["vae"]
    assert (recorded["scaling_factor"], recorded["shift_factor"]) == (0.13025, 0.1)


ROWS = np.column_stack([np.arange(7) % 10, np.random.default_rng(0).integers(0, 256, (7, 12))])
TEXT = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
HEADER = "label," + ",".join(f"pixel{n}" for n in range(12)) + "\n"


def chunks(tmp_path, train, *more, code=0):
    folder = tmp_path / "imagenet_data"
    folder.mkdir(exist_ok=True)
    (folder / "imagenet_train.CSV").write_bytes(train)
    if not (folder / "imagenet_val.csv").exists():
        (folder / "imagenet_val.csv").write_text(TEXT)
    return cli("run", "csv_chunks", *sets(input__shard_size=4, run__workers=0), *more, code=code)


@pytest.mark.parametrize(
    "train",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace(",", "\t").encode("utf-16"),
        TEXT.replace(",", ";").replace("\n", ";\n\n;;;\n").encode(),
        f"Données d'entraînement, 2026\n\n{HEADER}{TEXT}".encode("cp1252"),
        ("label," + ",".join(map(str, range(12))) + "\n" + TEXT.replace(",", ", ").rstrip()).encode(),
        "".join('"' + '","'.join(f"{value}.0" for value in row) + '"\r' for row in ROWS).encode(),
    ],
)
def test_csv_chunks(tmp_path, train):
    chunks(tmp_path, train)
    for split in ("train", "val"):
        for number, part in (("001", ROWS[:4]), ("002", ROWS[4:])):
            for name, expected in (("chunk", part[:, 1:] / 255), ("labels", np.eye(10)[part[:, 0]])):
                path = tmp_path / f"imagenet_data/{split}_{name}_{number}.csv"
                assert path.read_text() == pd.DataFrame(expected).to_csv(header=False, index=False)
                close(pd.read_csv(path, header=None), expected, 1e-15)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (pd.DataFrame(ROWS).to_csv(index=False), "may be a header or data"),
        (pd.DataFrame(ROWS).to_csv(), "first column"),
        ("a,b,label\n1,2,3\n", "first column"),
        ("p0,p1,p2,animal\n1,2,3,4\n", "first column"),
        ("", "no row of numbers"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, train, message):
    assert message in chunks(tmp_path, train.encode(), code=2).err


def test_bad_rows_are_skipped_by_line_and_the_rest_stay_aligned(tmp_path):
    lines = TEXT.splitlines()
    lines[0], lines[1], lines[2] = lines[0][1:], "10" + lines[1][1:], lines[2] + ",9"
    lines[4], lines[5] = "-1" + lines[4][1:], "2.5" + lines[5][1:]
    lines.append("total; 7 rows")
    chunks(tmp_path, "\n".join(lines).encode(), *sets(output__type="npy"))
    skipped = cli("status", "csv_chunks", "--skipped").out.splitlines()
    assert [f"line {n} of" in text for n, text in zip((1, 2, 3, 5, 6, 8), skipped, strict=True)] == [True] * 6
    for number, row in (("001", ROWS[3]), ("002", ROWS[6])):
        np.testing.assert_array_equal(np.load(f"imagenet_data/train_chunk_{number}.npy"), [row[1:] / 255], strict=True)
        assert np.load(f"imagenet_data/train_labels_{number}.npy").tolist() == [np.eye(10)[row[0]].tolist()]


def test_a_csv_that_shrinks_takes_its_last_chunk_along(tmp_path):
    chunks(tmp_path, TEXT.encode())
    (tmp_path / "imagenet_data/imagenet_train.CSV").write_text("".join(TEXT.splitlines(True)[:4]))
    assert status("csv_chunks")["shards"]["stale"] == 1
    assert "input.allow_missing" in cli("run", "csv_chunks", *sets(input__shard_size=4), code=1).err
    cli("run", "csv_chunks", *sets(input__shard_size=4, input__allow_missing=True))
    assert [path.name for path in tmp_path.glob("*/train_chunk*")] == ["train_chunk_001.csv"]


def test_csv_files_may_move_but_others_do_not_replace_their_chunks(tmp_path, out):
    chunks(tmp_path, TEXT.encode(), "--output", out)
    (tmp_path / "imagenet_data").rename("moved")
    job = ["csv_chunks", "--output", out, *sets(input__shard_size=4)]
    assert "Nothing to encode" in cli("run", *job, "--input", "moved").out
    (tmp_path / "other").mkdir()
    for split in ("train", "val"):
        (tmp_path / f"other/imagenet_{split}.csv").write_text("".join(TEXT.splitlines(True)[::-1]))
    assert "from another input" in cli("run", *job, "--input", "other", code=2).err
