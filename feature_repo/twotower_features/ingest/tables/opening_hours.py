"""Opening hours as people write them, to shifts in minutes since Monday 00:00."""

import re
from dataclasses import replace

import polars as pl

from twotower_core.errors import InputError
from twotower_core.spec.tables import Hours
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.loader import Loader, require
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.headers import squashed
from twotower_features.ingest.tables.columns import named
from twotower_features.ingest.values.cells import as_written, is_placeholder, to_labels

_DAY = 24 * 60
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SPANS = {
    **dict.fromkeys(["daily", "everyday", "all"], range(7)),
    **dict.fromkeys(["weekday", "weekdays"], range(5)),
    **dict.fromkeys(["weekend", "weekends"], range(5, 7)),
}
# A workbook's times of day come with a date at the start of its calendar.
_CLOCK = r"""(?x) ^ (?: (?: 1899-12-3[01] | 19(?:00|04|70)-01-01 ) [\ t] )?
    (?<hour> [0-9]{1,2}? ) (?: [:.h]? (?<minute> [0-5][0-9] ) (?: :[0-5][0-9] (?:\.[0-9]+)? )? )?
    \s* (?: (?<half> [ap] ) \.?m?\.? | h )? $"""


def load_hours(loader: Loader, hours: Hours) -> RawTable:
    columns = named("items.hours", hours, "item", "day")
    return Assembly(loader, "items.hours", hours, columns, _spellings(hours)).whole()


def to_timetables(table: RawTable, hours: Hours) -> pl.DataFrame:
    """`id` and `hours`, for the items whose hours are given. `table.clean` holds the ids."""
    table, shifts = _with_padded_clocks(table, hours), []
    for opens, closes in zip(hours.opens, hours.closes, strict=True):
        if "{day}" in opens:
            for number, day in enumerate(_WEEKDAYS):
                pair = (_column_for(table, column, day) for column in (opens, closes))
                shifts.append(_shifts(table, *pair).with_columns(day=pl.lit([number])))
        else:
            days = _weekdays(table, hours.day, hours.monday) if hours.day else pl.lit([*range(7)])
            # A row about a day says that it is a day off, even if its times are blank.
            stated = pl.col("stated") | bool(hours.day)
            shifts.append(_shifts(table, opens, closes).with_columns(stated, day=days))
    week = pl.concat(shifts).filter("stated").explode("day")
    if hours.day and hours.monday is None:
        _question_numbering(table, hours.day, week)
    shift = pl.struct((pl.col("opens", "closes") + _DAY * pl.col("day")).cast(pl.Int32))
    ordered = week.select("id", "opens", hours=shift).unique().sort("hours")
    return ordered.group_by("id").agg(pl.col("hours").filter(pl.col("opens").is_not_null()))


def _with_padded_clocks(table: RawTable, hours: Hours) -> RawTable:
    """Where times are numbers such as 1730, they have lost their leading zeros: 30 is 00:30."""
    columns = [name for name in table.columns if name in _spellings(hours)]
    digits = {name: table.labels(name).str.extract("^([0-9]{1,4})$") for name in columns}
    numbers = pl.concat([pl.Series(dtype=pl.String), *digits.values()]).drop_nulls().cast(pl.Int32)
    if not (numbers >= 100).any():
        return table
    by_quarters = (numbers % 15 == 0) | (numbers == _DAY - 1)
    could_be_minutes = by_quarters.all() and not (numbers % 100 % 15 == 0).all()
    for name, text in digits.items():
        number = text.cast(pl.Int32)
        if could_be_minutes and (odd := number % 100 % 15 != 0).any():
            raise InputError(
                f"{table.cite(odd, name)}, which looks like minutes since midnight. If so, give "
                f"`{table.key}.compute` each such column as printf('%d:%02d', \"{name}\" // 60, "
                f'"{name}" % 60). If not, write 540 as 05:40.'
            )
        if (odd := (text.str.len_bytes() < 3) & (number <= 24) & (number % 15 != 0)).any():
            raise InputError(
                f"{table.cite(odd, name)}, among times such as 1730, so it could be hours or "
                "minutes. Write it as 09:00 or 00:09."
            )
    padded = (text.str.zfill(4).fill_null(table.labels(name)) for name, text in digits.items())
    return replace(table, raw=table.raw.with_columns(padded))


def _spellings(hours: Hours) -> list[str]:
    """The names that the columns of opening and closing times may have."""
    return [
        column.replace("{day}", day[:length])
        for column in (*hours.opens, *hours.closes)
        for day in _WEEKDAYS
        for length in (None, 3)
    ]


def _column_for(table: RawTable, pattern: str, day: str) -> str:
    short = pattern.replace("{day}", day[:3])
    return short if short in table else pattern.replace("{day}", day)


def _shifts(table: RawTable, opens: str, closes: str) -> pl.DataFrame:
    """Minutes since the day began; null on a day off. `stated` is false for blank cells."""
    require({opens: "items.hours.opens", closes: "items.hours.closes"}, table)
    start, end = _minutes(table, opens), _minutes(table, closes)
    if (lopsided := start.is_null() != end.is_null()).any():
        raise InputError(f"{table.cite(lopsided, opens, closes)}. A shift needs both times.")
    begins, ends = pl.col("opens"), pl.col("closes")
    ends = pl.when(ends == _DAY - 1).then(_DAY).otherwise(ends)  # 23:59 means midnight.
    return table.clean.with_columns(opens=start, closes=end).select(
        "id",
        opens=begins,
        closes=pl.when(ends <= begins).then(ends + _DAY).otherwise(ends),
        stated=table.raw[opens].is_not_null(),
    )


def _minutes(table: RawTable, column: str) -> pl.Series:
    written = table.coded(column, to_labels)
    text = written.values.str.to_lowercase().replace({"noon": "12:00", "midnight": "0:00"})
    text = text.str.replace(":0$", ":00")
    if (
        (is_fraction := text.str.contains(r"\.(25|50|75)$")).sum()
        == text.str.contains(r"\.[0-9]").sum()
        > 0
    ):
        raise InputError(
            f"{table.cite(is_fraction.gather(written.codes), column)}, which could be minutes or a "
            "fraction of an hour. Write it with a colon."
        )
    hour, minute = pl.col("hour").cast(pl.Int32), pl.col("minute").cast(pl.Int32).fill_null(0)
    afternoon = 12 * (pl.col("half") == "p").cast(pl.Int32)
    hour = pl.when(pl.col("half").is_null()).then(hour).when(hour <= 12).then(hour % 12 + afternoon)
    clock = text.str.extract_groups(_CLOCK).struct.unnest()
    minutes = clock.select(pl.when(hour <= 30).then(60 * hour + minute)).to_series()
    is_odd = minutes.is_null() & ~is_placeholder(text) & (text != "closed")
    if (unread := is_odd.gather(written.codes)).any():
        raise InputError(
            f"{table.cite(unread, column)}, which is not a time of day. Write opening hours as "
            "08:30 or 8:30 pm, and a day off as `closed` or as empty cells."
        )
    return minutes.gather(written.codes)


def _weekdays(table: RawTable, column: str, monday: int | None) -> pl.Series:
    """The days that each row is about, with Monday as 0."""
    text = table.labels(column).fill_null("")
    meanings = {each: _days_meant(each, 1 if monday is None else monday) for each in text.unique()}
    if unknown := [each for each, days in meanings.items() if not days]:
        raise InputError(
            f"{table.cite(text.is_in(unknown), column)}, which is not a weekday. "
            "Write Monday, Mon, Mon-Fri, daily or a number."
        )
    return text.replace_strict(meanings, return_dtype=pl.List(pl.Int64))


def _days_meant(text: str, monday: int) -> list[int]:
    def day(name: str) -> int | None:
        if re.fullmatch("0?[0-7]", name):
            return (int(name) - monday) % 7
        named = [at for at, each in enumerate(_WEEKDAYS) if each.startswith(name.removesuffix("s"))]
        return named[0] if len(named) == 1 else None

    days: list[int] = []
    for part in re.split(r"[,;/&|]|\band\b", text.lower()):
        ends = [day(squashed(end)) for end in re.split(r"[-\N{EN DASH}]|\bto\b", part)]
        if squashed(part) in _SPANS:
            days += _SPANS[squashed(part)]
        elif ends[0] is None or ends[-1] is None or len(ends) > 2:
            return []
        else:
            days += ((ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1))
    return days


def _question_numbering(table: RawTable, column: str, week: pl.DataFrame) -> None:
    """Numbers are read as in ISO 8601 only where they run to 7, or where all days are alike."""
    text = as_written(table.raw[column])
    numbered = text.str.contains("[0-9]")
    days_of_shift = (
        week.drop_nulls().group_by("id", "opens", "closes").agg(pl.col("day").n_unique())["day"]
    )
    if not numbered.any() or (days_of_shift == 7).all():
        return
    advice = "Set `items.hours.monday` to Monday's number: 0, 1 or 2."
    if not text.str.contains("7").any():
        raise InputError(
            f"{table.cite(numbered, column)}, and weekdays are numbered from Sunday in some "
            f"systems and from Monday in others. {advice}"
        )
    table.rejects.warnings.append(f"`{column}` is read with Monday as 1 and Sunday as 7. {advice}")
