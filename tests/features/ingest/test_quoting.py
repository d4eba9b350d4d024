"""Every line of delimited text is an event, is set aside, or is the cause of a refusal."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.ingest.exports import read
from twotower_core.errors import InputError
from twotower_features.ingest.sources import text

HEADER = ["user", "item", "note", "time"]
DIALECTS = {
    "standard": {},
    "all quoted": {"quoting": csv.QUOTE_ALL},
    "spark": {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL},
}


def rows_with(notes):
    return [[f"u{at:02}", "a", note, "2024-03-04 12:00"] for at, note in enumerate(notes)]


def read_text(folder, content, **events):
    (folder / "orders.csv").write_text(content, newline="")
    return read(folder, {"query": "note"} | events)


def unquoted(notes, separator):
    return "".join(separator.join(row) + "\n" for row in [HEADER, *rows_with(notes)])


@given(
    notes=st.lists(st.text('x ,\t"\n', max_size=6).map("<{}>".format), min_size=1, max_size=8),
    dialect=st.sampled_from(list(DIALECTS)),
    separator=st.sampled_from(",\t"),
    block=st.sampled_from([70, 1 << 22]),
)
def test_what_a_writer_quoted_comes_back(tmp_path_factory, notes, dialect, separator, block):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, **DIALECTS[dialect])
    writer.writerows([HEADER, *rows_with(notes)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        reading = read_text(tmp_path_factory.mktemp("quoted"), content.getvalue())
    assert reading.dataset.events["query"].to_list() == notes


@given(
    notes=st.lists(st.text('x "\\', max_size=4), min_size=2, max_size=10),
    separator=st.sampled_from(",\t"),
)
def test_no_line_vanishes_into_a_stray_quote(tmp_path_factory, notes, separator):
    content = unquoted(["plain", *notes], separator)
    summary = read_text(tmp_path_factory.mktemp("stray"), content, max_set_aside=1).summary
    assert summary.events + sum(summary.set_aside.values()) == 1 + len(notes)


def test_tab_separated_cells_may_start_and_end_with_a_quote(tmp_path):
    notes = ["ok", '"Best pizza', "ok", "ok", 'size 12"', "ok"]
    reading = read_text(tmp_path, unquoted(notes, "\t"))
    assert reading.dataset.events["query"].to_list() == notes
    assert "row 3 has a quote" in reading.summary.warnings[0]


@pytest.mark.parametrize(
    ("line", "note"),
    [('"TV 32\\", black",', 'TV 32", black'), ("one\\\ntwo,x", "one\ntwo"), ("C:\\", "C:\\")],
)
def test_a_backslash_escapes_only_where_the_row_would_not_fit(tmp_path, line, note):
    content = f"user,item,time,note,more\nu,a,2024-03-04,{line}\n"
    content = content.replace(",more", "") if line.endswith("\\") else content
    assert read_text(tmp_path, content).dataset.events["query"].to_list() == [note]


def test_rows_inside_a_quoted_cell_are_set_aside_by_name(tmp_path):
    notes = ["ok", '"Best pizza', "ok", "ok", 'size 12"', "ok"]
    with pytest.raises(InputError, match="3 rows inside a quoted cell that spans lines"):
        read_text(tmp_path, unquoted(notes, ","))
