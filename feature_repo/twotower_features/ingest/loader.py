"""Stacking the batches of a source into one table of the columns that were asked for."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Source
from twotower_features.ingest.personal import PersonalColumns
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, ROW, Rejects
from twotower_features.ingest.sources import grid
from twotower_features.ingest.sources.batches import Batch, BatchReader
from twotower_features.ingest.sources.selection import FLAW
from twotower_features.ingest.values import cells
from twotower_features.ingest.values.nested import holds_records

_COLUMNS_SHOWN = 30
_NO_SPEC = "file"
_NO_HEADER = "Does it have a header? If not, list the names of its columns in `header`."
_REMEDIES = {
    grid.OVERFLOW: "Put quotes around cells that hold the separator.",
    grid.OPEN_QUOTE: 'Write a quote inside a quoted cell as "".',
    grid.INSIDE_QUOTES: 'It looks like a row, so a quote above may be stray. Write one as "".',
    grid.ABOVE_HEADER: "Move the header to the top.",
}


class MissingColumnError(InputError):
    """A table lacks the column that a key of the spec, such as `events.location.lat`, names."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Loader:
    folder: Path
    zone: str = "UTC"
    frames: Mapping[str, Any] = field(default_factory=dict)  # These stand in for files, by path.
    personal: Mapping[str, PersonalColumns] = field(default_factory=dict)  # By table.
    rejects: Rejects = field(default_factory=Rejects)
    joined: dict[tuple[str, str], str] = field(default_factory=dict)  # Paths, by table and column.
    join_tables: dict[str, RawTable] = field(default_factory=dict)  # By key, each read once.

    def load(self, key: str, source: Source, wanted: Collection[str]) -> RawTable:
        """Those of the wanted columns that a source has."""
        reader = BatchReader(self.folder, self.frames, self.rejects.warnings)
        batches = reader.read("" if key == _NO_SPEC else key, source, wanted)
        return self.stack(key, source, list(batches))

    def stack(self, key: str, source: Source, batches: Sequence[Batch]) -> RawTable:
        """One table of some batches, less the rows that have a flaw."""
        batches = [each for each in batches if each.rows.height] or batches[:1]
        if not batches:
            raise InputError(f"{without_credentials(source.path)} is empty.")
        rows = _stacked(batches)
        header = tuple(dict.fromkeys(name for each in batches for name in each.header))
        personal = self.personal.get(key, PersonalColumns())
        flaws = rows.drop_in_place(FLAW)
        table = RawTable(key, source, self.zone, self.rejects, header, rows, personal)
        self.rejects.rows_read[key] = len(table)
        if flaws.count():
            table.record(flaws == grid.NOT_DATA, grid.NOT_DATA)
            for flaw, remedy in _REMEDIES.items():
                table.reject(flaws == flaw, flaw, advice=remedy)
            table = table.keep(flaws.is_null())
        raw = pl.DataFrame(map(_as_text_if_bytes, table.raw))
        return replace(table, raw=raw, continued_by=batches[-1].continued_by)


def read_table(
    path: str | Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    zone: str = "UTC",
    user: str = "user_id",
) -> RawTable:
    """Any table of a user's in which every row must be sound, such as a batch of requests."""
    source = Source(path=str(path), max_set_aside=0)
    personal = PersonalColumns(frozenset([user, "user_id"]), frozenset(["query"]), True)
    table = Loader(Path.cwd(), zone, personal={_NO_SPEC: personal}).load(
        _NO_SPEC, source, [*required, *optional]
    )
    require(dict.fromkeys(required, ""), table)
    return table.settle()


def require(columns: Mapping[str, str], table: RawTable, *joined: RawTable) -> None:
    """`columns` maps each name to the spec key that asks for it."""
    for column, key in columns.items():
        if column not in table:
            paths = " or ".join(each.path for each in (table, *joined))
            header = [name for each in (table, *joined) for name in each.header]
            unnamed = any(
                each.personal.rows_are_personal and not each.columns for each in (table, *joined)
            )
            hint = _hint(column, header, quotable=not unnamed)
            asked = f", which `{key}` names" if key else ""
            raise MissingColumnError(f"There is no column `{column}` in {paths}{asked}.{hint}", key)


def _hint(column: str, header: Sequence[str], *, quotable: bool) -> str:
    """The columns there are. A first row with none that is wanted may be a user's, not a header."""
    if not quotable:
        return f" Its first row has none of the names asked for. {_NO_HEADER}"
    names = ", ".join(f"`{name[:40]}`" for name in header[:_COLUMNS_SHOWN] if name.isprintable())
    more = " and more" if len(header) > _COLUMNS_SHOWN else ""
    is_data = any(not name.lstrip("_#")[:1].isalpha() for name in header if name)
    return (
        f"{suggestion(column, header)} The columns are {names}{more}." + is_data * f" {_NO_HEADER}"
    )


def _as_text_if_bytes(column: pl.Series) -> pl.Series:
    """Bytes that have no text stay as they are, and are refused where they are used."""
    with suppress(cells.CellError):
        return cells.from_bytes(column) if column.dtype == pl.Binary else column
    return column


def _stacked(batches: Sequence[Batch]) -> pl.DataFrame:
    """A column whose type differs between batches becomes text."""
    types: dict[str, set[pl.DataType]] = {}
    for batch in batches:
        for column in batch.rows:
            types.setdefault(column.name, set())
            if column.count():
                types[column.name].add(column.dtype)
    origins = pl.Enum(list(dict.fromkeys(batch.origin for batch in batches)))
    frames = []
    for batch in batches:
        lacking = set(types) - {*batch.rows.columns, batches[-1].continued_by}
        found = set(batch.rows.columns) - {ROW, FLAW}
        if lacking and not (batch.is_sparse and found):
            raise InputError(
                f"{batch.origin} has no column `{min(lacking)}`, though other files have."
                + _hint(min(lacking), batch.header, quotable=bool(found))
            )
        columns = (_conformed(batch.rows, name, dtypes) for name, dtypes in types.items())
        origin = pl.Series(FILE, [batch.origin], origins).new_from_index(0, batch.rows.height)
        frames.append(pl.DataFrame([*columns, origin]))
    return pl.concat(frames)


def _conformed(rows: pl.DataFrame, name: str, dtypes: set[pl.DataType]) -> pl.Series:
    are_lists = dtypes and all(
        isinstance(each, pl.List) and not holds_records(each) for each in dtypes
    )
    mixed = pl.List(pl.String) if are_lists else pl.String()
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else mixed
    if name not in rows or not rows[name].count():
        return pl.Series(name, dtype=dtype).clear(rows.height)
    if len(dtypes) == 1:
        return rows[name]
    return rows[name].cast(dtype) if are_lists else cells.as_written(rows[name])
