"""Small tar shards of the kinds that users really bring, each with its right result."""

import gzip
import io
import tarfile

import numpy as np
from PIL import Image, PngImagePlugin

Members = list[tuple[str, bytes]]


def picture(seed: int, size: tuple[int, int] = (320, 256)) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def saved(image: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def tar(members: Members) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def header_offset(archive: bytes, member: int) -> int:
    return tarfile.open(fileobj=io.BytesIO(archive)).getmembers()[member].offset


def cases(seed: int = 0) -> dict[str, dict]:
    """Cases by name. Another seed gives the same kinds with other pictures."""

    def sample(key: str, image: bytes | None = None, ext: str = "jpg", text: bytes = b"a picture") -> Members:
        if image is None:
            image = saved(picture(seed + sum(key.encode()), (96, 64)), "JPEG")
        return [(f"{key}.{ext}", image), (f"{key}.json", b'{"n": 1}'), (f"{key}.txt", text)]

    def good(count: int, start: int = 0) -> Members:
        return [member for i in range(start, start + count) for member in sample(f"{i:03d}")]

    def same(odd: Members, clean: Members) -> dict:
        return {"tar": tar(odd), "clean": tar(clean), "result": "same"}

    def same_image(odd: bytes, ext: str, clean: Image.Image) -> dict:
        return same(sample("a", odd, ext), sample("a", saved(clean.convert("RGB")), "png"))

    def same_text(odd: bytes, clean: str) -> dict:
        return same(sample("a", text=odd), sample("a", text=clean.encode()))

    def skipped(bad: Members) -> dict:
        return {"tar": tar(good(20) + bad + good(20, 20)), "result": "skip", "written": 40, "skipped": "bad"}

    def encoded(members: Members, count: int) -> dict:
        return {"tar": tar(members), "result": "encode", "written": count}

    def failed(data: bytes) -> dict:
        return {"tar": data, "result": "fail"}

    rgb = picture(seed)
    jpeg = saved(rgb, "JPEG")
    grey = rgb.convert("L")
    cmyk = saved(rgb.convert("CMYK"), "JPEG", quality=95)
    hidden = rgb.convert("RGBA")
    hidden.paste((255, 0, 255, 0), (0, 0, 160, 256))
    on_white = rgb.copy()
    on_white.paste((255, 255, 255), (0, 0, 160, 256))
    turned = Image.Exif()
    turned[0x0112] = 6
    long_text = PngImagePlugin.PngInfo()
    long_text.add_text("parameters", "x" * 2_000_000, zip=True)
    whole = tar(good(6))
    cut = header_offset(whole, 9)
    one = sample("a")

    return {
        "cmyk-jpeg": same_image(cmyk, "jpg", Image.open(io.BytesIO(cmyk))),
        "png-named-jpg": same_image(saved(rgb), "jpg", rgb),
        "grey-16-bit": same_image(saved(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), "png", grey),
        "hidden-colour-under-alpha": same_image(saved(hidden), "png", on_white),
        "exif-rotated": same_image(saved(rgb.transpose(Image.Transpose.ROTATE_90), exif=turned), "png", rgb),
        "exif-garbled": same_image(
            saved(rgb, "JPEG", exif=b"Exif\0\0not a tiff header"), "jpg", Image.open(io.BytesIO(jpeg))
        ),
        "png-large-text-chunk": same_image(saved(rgb, pnginfo=long_text), "png", rgb),
        "caption-bom": same_text(b"\xef\xbb\xbfa red door", "a red door"),
        "caption-utf-16": same_text("café door".encode("utf-16"), "café door"),
        "caption-windows-1252": skipped([*sample("bad")[:2], ("bad.txt", "the café’s door".encode("cp1252"))]),
        "upper-case-extensions": same([(f"a.{name[2:].upper()}", data) for name, data in one], one),
        "macos-companions": same([x for name, data in one for x in ((f"._{name}", b"\0\5\26\7"), (name, data))], one),
        "gzip-inside": {"tar": gzip.compress(whole, mtime=0), "clean": whole, "result": "same"},
        "members-not-adjacent": {
            "tar": tar(sorted(good(6), key=lambda member: member[0][4:])),
            "clean": whole,
            "result": "same-or-fail",
        },
        "no-json": encoded([member for member in good(3) if not member[0].endswith(".json")], 3),
        "one-pixel": encoded(sample("a", saved(picture(seed, (1, 1))), "png"), 1),
        "thin-strip": encoded(sample("a", saved(picture(seed, (1, 20_000))), "png"), 1),
        "no-samples": encoded([], 0),
        "image-truncated": skipped(sample("bad", jpeg[: len(jpeg) // 2])),
        "image-empty": skipped(sample("bad", b"")),
        "image-is-html": skipped(sample("bad", b"<html>404</html>")),
        "image-400-megapixels": skipped(sample("bad", saved(Image.new("1", (20_000, 20_000))), "png")),
        "image-missing": skipped(sample("bad")[1:]),
        "caption-missing": skipped(sample("bad")[:2]),
        "json-invalid": skipped([(n, b"{oops" if n.endswith("json") else d) for n, d in sample("bad")]),
        "tar-cut-at-header": failed(whole[:cut]),
        "tar-cut-in-header": failed(whole[: cut + 100]),
        "tar-cut-in-data": failed(whole[: cut + 600]),
        "tar-header-damaged": failed(whole[:cut] + bytes([whole[cut] ^ 1]) + whole[cut + 1 :]),
        "tar-zero-bytes": failed(b""),
        "parquet-named-tar": failed(b"PAR1" + bytes(range(256)) * 8 + b"PAR1"),
        "no-captions-at-all": failed(tar([member for member in good(6) if not member[0].endswith(".txt")])),
        "two-tars-joined": {"tar": whole + tar(good(2, 6)), "clean": tar(good(8)), "result": "same-or-fail"},
    }
