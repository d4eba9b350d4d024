"""Text is UTF-8, or what a byte-order mark or the spec says. Nothing is guessed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.ingest.exports import orders, read
from twotower_core.errors import InputError
from twotower_features.ingest.sources import text


def items_in(folder, content, **events):
    (folder / "orders.csv").write_bytes(content)
    return read(folder, events).dataset.events["item"].to_list()


@pytest.mark.parametrize("item", ["Açaí", "€5 meal", "Ñoño", "борщ", "寿司"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, item):
    assert items_in(tmp_path, orders(item=["plain"] * 50 + [item]).encode())[-1] == item


@pytest.mark.parametrize(("item", "encoding"), [("Açaí", "cp1252"), ("борщ", "windows-1251")])
def test_other_bytes_give_the_line_and_the_key_to_set(tmp_path, item, encoding):
    content = orders(item=["a", "b", item]).encode(encoding)
    with pytest.raises(InputError, match=r"orders.csv line 4 is not text.*`events.encoding`"):
        items_in(tmp_path, content)
    assert items_in(tmp_path, content, encoding=encoding) == ["a", "b", item]


def test_one_stray_byte_is_named_and_garbles_nothing(tmp_path):
    content = orders(item=["Açaí", "Crème", "x?"]).encode().replace(b"?", b"\xe9")
    with pytest.raises(InputError, match=r"line 4 is not text in UTF-8. The rest of it is"):
        items_in(tmp_path, content)


def test_a_mark_wins_over_the_spec(tmp_path):
    content = orders(item=["Açaí"]).encode("utf-8-sig")
    assert items_in(tmp_path, content, encoding="cp1252") == ["Açaí"]


def test_utf_16_without_a_mark_is_named(tmp_path):
    with pytest.raises(InputError, match="such as `utf-16-le`"):
        items_in(tmp_path, orders(item="ab").encode("utf-16-le"))


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="ansii"):
        items_in(tmp_path, orders(item="ab").encode(), encoding="ansii")


@given(
    items=st.lists(st.text("aé€寿🍕", min_size=1), min_size=1, max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    block=st.integers(80, 120),
)
def test_blocks_may_end_anywhere(tmp_path_factory, items, encoding, ending, block):
    content = orders(item=items).replace("\n", ending).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        assert items_in(tmp_path_factory.mktemp("blocks"), content) == items
