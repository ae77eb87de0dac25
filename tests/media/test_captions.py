import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import cli
from support.data import flat_png, probe, read_tar, write_tar

from shardencode.media.captions import written_list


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


@pytest.mark.parametrize(
    "write",
    [
        str,
        json.dumps,
        lambda items: str(np.array(items)),
        lambda items: str(list(np.array(items))),
        lambda items: repr(np.array(items, object)),
    ],
)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(st.sampled_from("a é'\"\\,[]\n😀"), max_size=40), min_size=1, max_size=5))
@pytest.mark.slow
def test_a_list_is_read_back_however_it_was_written(write, items):
    assert written_list(write(items)) == items


@pytest.mark.parametrize("text", ["[draft] a cat", "[1, 2]", "['open", '["a"] and more', "[" * 99, "[['a']]"])
def test_other_text_in_brackets_is_no_list(text):
    assert written_list(text) is None
