"""A user's table on its way to being clean. Each row remembers its file and its number there."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Self

import polars as pl

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.spec.signature import KindName
from twotower_core.spec.tables import Source
from twotower_features.ingest.personal import PersonalColumns
from twotower_features.ingest.rejects import FILE, ROW, Rejects, SetAside, settle
from twotower_features.ingest.sources.headers import names_a_word_list
from twotower_features.ingest.values import cells
from twotower_features.ingest.values.codes import Coded
from twotower_features.ingest.values.side_by_side import side_by_side
from twotower_features.ingest.values.times import to_times

_LONGEST_SHOWN = 60
_PRIVATE = "[private]"


@dataclass(frozen=True)
class RawTable:
    key: str  # Where the spec describes it, such as `items.hours`.
    source: Source
    zone: str
    rejects: Rejects
    header: tuple[str, ...]  # Every column in the files, whether it was read or not.
    raw: pl.DataFrame  # The columns that were asked for, under those names, with `FILE` and `ROW`.
    personal: PersonalColumns
    clean: pl.DataFrame = field(default_factory=pl.DataFrame)  # What `add` was given.
    values: Mapping[str, pl.Series] = field(default_factory=dict)  # Of `clean`'s coded columns.
    continued_by: str | None = None  # A column that a row repeats to continue the one above.
    has_baskets: bool = False  # Its lists of items have been made a row for each item.

    def __len__(self) -> int:
        return self.raw.height

    def __contains__(self, column: str) -> bool:
        return column in self.raw

    @property
    def path(self) -> str:
        """The source's path, for messages."""
        return without_credentials(self.source.path)

    @property
    def columns(self) -> list[str]:
        return [name for name in self.raw.columns if name not in (FILE, ROW)]

    def ids(self, column: str) -> pl.Series:
        return self.parse(column, cells.to_ids)

    def labels(self, column: str) -> pl.Series:
        return self.parse(column, cells.to_labels)

    def text(self, column: str) -> pl.Series:
        return self.parse(column, cells.to_text)

    def tags(self, column: str) -> pl.Series:
        if names_a_word_list(column):
            return cells.to_tags(self.text(column).str.split(" "))
        return self.parse(column, cells.to_tags)

    def numbers(self, column: str, decimal: str | None = None) -> pl.Series:
        read = partial(cells.to_numbers, decimal=decimal or self.source.decimal)
        return self._readable(column, self.parse(column, read), "not a number")

    def flags(self, column: str) -> pl.Series:
        return self._readable(column, self.parse(column, cells.to_flags), "neither yes nor no")

    def times(self, column: str) -> pl.Series:
        """Null also where a database wrote a date such as 0001-01-01 for want of one."""
        is_zero = cells.as_written(self.raw[column]).str.starts_with("0000-00-00")
        table = replace(self, raw=self.raw.with_columns(cells.without(self.raw[column], is_zero)))
        times = table._readable(column, table.times_or_null(column), "not a time")
        return cells.without(times, times.dt.year() <= 1970)

    def times_or_null(self, column: str) -> pl.Series:
        read = partial(to_times, zone=self.zone, time_format=self.source.time_format)
        return self.parse(column, read)

    def feature(self, column: str, kind: KindName) -> pl.Series:
        read: dict[KindName, Callable[[str], pl.Series]] = {
            "category": self.labels,
            "number": self.numbers,
            "tags": self.tags,
            "text": self.text,
        }
        return read[kind](column)

    def parse(self, column: str, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
        try:
            return read(self.raw[column]).alias(column)
        except cells.CellError as error:
            problem = str(error).replace("{table}", self.key).replace("{column}", column)
            raise InputError(f"{self.cite(error.rows, column)}, {problem}.") from None

    def coded(self, column: str, read: Callable[[pl.Series], pl.Series]) -> Coded:
        """The same as `parse`, for a column whose cells repeat and are read each on its own."""
        try:
            return Coded.of(self.raw[column], read)
        except cells.CellError:
            return Coded.of(self.parse(column, read), read)  # That finds the row to cite.

    def cite(self, rows: pl.Series, *columns: str) -> str:
        """The first of some rows, as in "orders.csv row 812: `lat` is `205.2`"."""
        row = self.raw.slice(rows.arg_true()[0], 1)
        values = (
            f"`{name}` is {self.quote(name, cells.as_written(row[name])[0])}" for name in columns
        )
        file = re.sub(
            r"([^/=]+)=[^/]*(?=/)",
            lambda folder: f"{folder[1]}={_PRIVATE}" if folder[1] in self.personal else folder[0],
            row[FILE][0],
        )
        return f"{file} row {row[ROW][0]}: {' and '.join(values)}".removesuffix(": ")

    def quote(self, column: str, cell: str | None) -> str:
        """A cell as messages show it: never a user's id or search text, even in another column."""
        if cell is None:
            return "empty"
        if column in self.personal or self._repeats_personal(cell):
            return _PRIVATE
        printable = "".join(each if each.isprintable() else " " for each in cell[:_LONGEST_SHOWN])
        return f"`{printable}{'...' if len(cell) > _LONGEST_SHOWN else ''}`"

    def doubt(
        self, rows: pl.Series, among: int, problem: str, outcome: str, *, fault: bool = True
    ) -> None:
        """Warn of a problem with some cells, or stop if it is a fault and too many have it."""
        count = f"({rows.sum():,} of {among:,} rows)"
        too_many = rows.sum() > ceil(self.source.max_set_aside * among) or rows.sum() == among
        if fault and too_many:
            raise InputError(f"{problem} {count}")
        self.rejects.warnings.append(f"{problem} {outcome} {count}")

    def add(self, **columns: pl.Series | Coded) -> Self:
        values = {name: each.values for name, each in columns.items() if isinstance(each, Coded)}
        named = [
            (each.codes if isinstance(each, Coded) else each).alias(name)
            for name, each in columns.items()
        ]
        clean = pl.DataFrame([*self.clean, *named])
        return replace(self, clean=clean, values={**self.values, **values})

    def add_each(self, *reads: Callable[[Self], Mapping[str, pl.Series | Coded]]) -> Self:
        """`add` the columns that some functions read, at once. They may warn, but not set aside."""
        tables = [replace(self, rejects=Rejects()) for _ in reads]
        found = side_by_side(lambda at: reads[at](tables[at]), range(len(reads)), len(self))
        self.rejects.warnings.extend(each for table in tables for each in table.rejects.warnings)
        return self.add(**{name: column for columns in found for name, column in columns.items()})

    def decoded(self, rows: pl.Series | None = None) -> pl.DataFrame:
        """`clean`, or some of its rows, with values in place of codes."""

        def column(name: str) -> pl.Series:
            cells, values = self.clean[name], self.values.get(name)
            if values is not None and cells.has_nulls():  # Nulls make gathering slow.
                cells, values = cells.fill_null(len(values)), values.extend_constant(None, 1)
            cells = cells if rows is None else cells.rechunk().gather(rows)
            return cells if values is None else values.rechunk().gather(cells).alias(name)

        count = self.clean.height if rows is None else len(rows)
        return pl.DataFrame(side_by_side(column, self.clean.columns, count))

    def is_in(self, name: str, values: pl.Series) -> pl.Series:
        """Whether each row's value of a coded column is among some."""
        return self.values[name].is_in(values.implode()).gather(self.clean[name])

    def keep(self, rows: pl.Series) -> Self:
        if rows.fill_null(False).all():
            return self
        clean = self.clean.filter(rows) if self.clean.width else self.clean
        return replace(self, raw=self.raw.filter(rows), clean=clean)

    def record(self, rows: pl.Series, reason: str, fault: str | None = None) -> None:
        if rows.any():
            self.rejects.entries.append(SetAside(self.key, reason, self.raw.filter(rows), fault))

    def skip(self, rows: pl.Series, reason: str) -> Self:
        """Set aside rows that a sound export may well hold."""
        self.record(rows, reason)
        return self.keep(~rows.fill_null(False))

    def reject(self, rows: pl.Series, reason: str, *columns: str, advice: str = "") -> Self:
        """Set aside faulty rows, which count towards `max_set_aside`."""
        if rows.any():
            self.record(rows, reason, f"{self.cite(rows, *columns)}. {advice}".strip())
        return self.keep(~rows.fill_null(False))

    def settle(self) -> Self:
        """Stop if too many rows were faulty or none is left, and otherwise warn of the faults."""
        counts = self.rejects.notes().set_aside
        self.rejects.warnings.extend(settle(self.key, self.source, counts, len(self)))
        return self

    def _repeats_personal(self, cell: str) -> bool:
        """Whether a cell is a value of a personal column, or has one among its words."""
        words = [word for word in re.split(r"[\s,;|]+|_", cell) if len(word) > 3]
        personal = (self.raw[name] for name in self.columns if name in self.personal)
        return any(cells.as_written(each).is_in([cell, *words]).any() for each in personal)

    def _readable(self, column: str, values: pl.Series, problem: str) -> pl.Series:
        raw = self.raw[column]
        if values.null_count() > raw.null_count():
            unread = values.is_null() & ~cells.is_placeholder(
                cells.without(raw, values.is_not_null())
            )
            unread &= raw.is_not_null()
            if unread.any():
                advice = f"If it means no value, list it under `{self.key}.missing`."
                message = f"{self.cite(unread, column)}, which is {problem}. {advice}"
                self.doubt(unread, raw.count(), message, "Such cells are read as empty.")
        return values
