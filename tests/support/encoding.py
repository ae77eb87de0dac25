import json
import shutil

import torch
from PIL import Image

import shardencode
from support.commands import cli, sets
from support.data import PHOTOS

CAPTIONS = json.loads((PHOTOS / "captions.json").read_text())
NAMES = sorted(CAPTIONS)
TEXTS = [CAPTIONS[name] for name in NAMES]
IN_PROCESS = sets(run__workers=0)


def images():
    return [Image.open(PHOTOS / name).convert("RGB") for name in NAMES]


def job(tmp_path, outputs, output="out", **settings):
    fields = "".join(f'{name} = "e.{name}"\n' for name in outputs)
    (tmp_path / "job.toml").write_text(f'[input]\ntype = "folder"\n[output.fields]\n{fields}')
    more = sets(input__captions=PHOTOS / "captions.json", **{f"encoders__e__{k}": v for k, v in settings.items()})
    return ["job.toml", "--input", PHOTOS, "--output", output, "--device", "cpu", *more]


def encoded(tmp_path, outputs, *more, **settings):
    shutil.rmtree("out", ignore_errors=True)
    cli("run", *job(tmp_path, outputs, **settings), *IN_PROCESS, *more)
    return stored()


def refusal(tmp_path, outputs, **settings):
    shutil.rmtree("out", ignore_errors=True)
    result = cli("run", *job(tmp_path, outputs, **settings), *IN_PROCESS, code=None)
    (message,) = [line for line in result.err.splitlines() if "error: " in line]
    assert result.code in (1, 2) and "Traceback" not in result.err and 'File "' not in result.err
    return message


def stored():
    dataset = shardencode.Dataset("out")
    return dataset.collate(list(dataset))


def close(ours, theirs, atol=1e-4):
    torch.testing.assert_close(ours, theirs.detach(), atol=atol, rtol=0)
