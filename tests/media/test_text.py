import io

import pytest
from support.commands import cli
from support.data import flat_png, probe, write_tar

from shardencode.media.text import decode, lines

WESTERN = ["the café’s door", "£5", "€", "Über", "ÉÈ", "½ × ¾", "L'été à Noël…", "¿Qué?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-be"])
def test_unicode_is_no_guess(encoding):
    mark = "\ufeff" * encoding.endswith("be")
    for text in [*WESTERN, "猫の写真", "привет", "😀"]:
        assert decode((mark + text).encode(encoding)) == (text, False)
        file = io.BufferedReader(io.BytesIO(f"{mark}{text}\r\n{text}".encode(encoding)))
        assert list(lines(file, None)) == [(f"{text}\r\n", False), (text, False)]


@pytest.mark.parametrize("text", WESTERN)
def test_western_text_is_a_guess_unless_its_encoding_is_named(text):
    assert decode(text.encode("cp1252")) == (text, True)
    assert decode(text.encode("cp1252"), "cp1252") == (text, False)


def test_the_summary_counts_the_guesses(tmp_path):
    captions = ["café".encode("cp1252"), "café".encode(), "£5".encode("cp1252")]
    entries = [entry for n, text in enumerate(captions) for entry in ((f"{n}.png", flat_png(n)), (f"{n}.txt", text))]
    source = write_tar(tmp_path / "0.tar", entries)
    (note,) = (line for line in cli("run", *probe(source, "out")).out.splitlines() if "noted" in line)
    assert note.startswith("  noted 2: ") and "Windows-1252" in note and "input.encoding" in note
    assert "noted" not in cli("run", *probe(source, "named", input__encoding="cp1252")).out
