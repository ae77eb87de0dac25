import io

import pytest

from shardencode.media.text import decode, lines

WESTERN = ["the café’s door", "£5", "€", "Über", "ÉÈ", "½ × ¾", "L'été à Noël…", "¿Qué?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-be"])
def test_unicode_needs_no_setting(encoding):
    mark = "\ufeff" * encoding.endswith("be")
    for text in [*WESTERN, "猫の写真", "привет", "😀"]:
        assert decode((mark + text).encode(encoding)) == text
        file = io.BufferedReader(io.BytesIO(f"{mark}{text}\r\n{text}".encode(encoding)))
        assert list(lines(file, None)) == [f"{text}\r\n", text]


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("zażółć", "cp1250"), ("猫的照片", "gbk")])
def test_other_text_is_refused_unless_its_encoding_is_named(text, encoding):
    with pytest.raises(UnicodeDecodeError):
        decode(text.encode(encoding))
    assert decode(text.encode(encoding), encoding) == text
    assert decode(text.encode("utf-8-sig"), encoding) == decode(text.encode("utf-16"), encoding) == text
