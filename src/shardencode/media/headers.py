"""What an image's header says, where Pillow would decode it, or take memory for it, before telling."""

JXL_STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
# By a WebP's first chunk: where the width is, its bits, and the bits from there to the height.
_WEBP_LAYOUTS = {b"WEBPVP8 ": (26, 14, 16), b"WEBPVP8L": (21, 14, 14), b"WEBPVP8X": (24, 24, 24)}
_JXL_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def early_size(data: bytes) -> tuple[int, int]:
    """The width and height of a WebP or JPEG XL image, and zeros for any other."""
    if data.startswith(JXL_STARTS):
        return _jxl_size(_jxl_codestream(data))
    if data[8:16] not in _WEBP_LAYOUTS:
        return 0, 0
    start, bits, step = _WEBP_LAYOUTS[data[8:16]]
    both = int.from_bytes(data[start : start + 6], "little")
    return both % (1 << bits), (both >> step) % (1 << bits)


def png_exif(data: bytes) -> bytes | None:
    """It may follow the pixels."""
    at = 8
    while at < len(data):
        length = int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] == b"eXIf":
            return data[at + 8 : at + 8 + length]
        at += length + 12
    return None


def _jxl_codestream(data: bytes) -> bytes:
    """Its first bytes. In a container it starts in the first box of the type jxlc or jxlp."""
    at = 0
    while not data.startswith(JXL_STARTS[0]) and at < len(data):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        size, body = (int.from_bytes(data[at + 8 : at + 16]), at + 16) if size == 1 else (size, at + 8)
        if kind in (b"jxlc", b"jxlp"):
            at = body + 4 * (kind == b"jxlp")
            break
        at += max(size, 8)
    return data[at : at + 12]


def _jxl_size(start: bytes) -> tuple[int, int]:
    bits = int.from_bytes(start[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, ratio = side(), take(3)
    return (height * _JXL_RATIOS[ratio - 1][0] // _JXL_RATIOS[ratio - 1][1] if ratio else side()), height
