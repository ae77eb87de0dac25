import json

import shardencode
from support.commands import cli, sets
from support.data import flat_png, probe

NAMES = ["1.jpg", "1.png", "a/same.png", "b/same.png", "bad.png", "photo.png", "photo.v2.jpg", "y.png", "z.png"]
BAD = NAMES.index("bad.png")


def image_bytes(number):
    return b"junk" if number == BAD else flat_png(number)


def write_loose(folder, names=NAMES):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image_bytes(number))


def captions_of(source, output, code=0, **settings):
    stored = {"output__fields__colour": "probe.colour", "output__fields__txt": "input.text"}
    result = cli("run", *probe(source, output, run__workers=0, **stored, **settings), code=code)
    return result.err if code else [(s["__key__"], int(s["colour"][0]), s["txt"]) for s in shardencode.Dataset(output)]


def passed_on(tmp_path, out, values, code=0, name="x", **settings):
    rows = [{"id": number, "x": value} for number, value in enumerate(values)]
    (tmp_path / "list.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / "job.toml").write_text(f'[input]\ntype = "manifest"\n[output.fields."{name}"]\nvalue = "input.x"\n')
    result = cli("run", "job.toml", "--input", "list.jsonl", "--output", out, *sets(**settings), code=code)
    return result.err if code else [sample[name] for sample in shardencode.Dataset(out)]
