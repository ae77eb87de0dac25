import pytest
from support.commands import cli
from support.data import flat_png, probe, read_tar, write_tar


@pytest.mark.parametrize(
    ("caption", "more", "text"),
    [
        ("ça va".encode("utf-16-le"), {}, "ça va"),
        ("ça va".encode("utf-32"), {}, "ça va"),
        (b"two\r\nlines\r\n", {}, "two\nlines"),
        (b"", {}, ""),
        ("привет мир".encode("cp1251"), {"input__encoding": "cp1251"}, "привет мир"),
        ("привет мир".encode("cp1251"), {}, None),
        ("猫の写真".encode("shift_jis"), {}, None),
        (b"", {"input__text": "json.half"}, "a �"),
        (b"", {"input__text": "json.none"}, None),
        (b"", {"input__text": "json.none", "input__missing_text": "empty"}, ""),
    ],
)
def test_captions_are_right_or_skipped(tmp_path, out, caption, more, text):
    entries = [("a.png", flat_png(0)), ("a.txt", caption), ("a.json", b'{"half": "a \\ud83d", "none": null}')]
    more |= {"output__fields__txt": "input.text", "output__fields__c": "probe.colour"}
    cli("run", *probe(write_tar(tmp_path / "0.tar", entries), out, **more), code=int(text is None))
    assert [sample["txt"].decode() for sample in read_tar(out / "0.tar").values()] == [text] * (text is not None)
