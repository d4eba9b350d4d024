"""Columns of times in any common spelling, as UTC. What cannot be read becomes null."""

import re
from contextlib import suppress

import polars as pl
import pyarrow as pa

from twotower_core.data.clock import DAY, MINUTE, SECOND, to_utc
from twotower_core.data.dataset import TIME
from twotower_features.ingest.values.cells import CellError, as_written, without

_WALL = pl.Datetime("us")
_SAMPLE = 200
_AT_ONCE = 1 << 17

# Spellings with one meaning, which polars reads fast. `_SPELLED` takes the rest.
_FORMATS = (
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%dT%H:%M:%S%.f",
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y%m%dT%H%M%S%#z",
    "%Y%m%dT%H%M%S",
    "%a %b %d %H:%M:%S %z %Y",
    "%a %b %e %H:%M:%S %Y",
)
_SPELLED = r"""(?x) ^ (?: (?:mon|tue|wed|thu|fri|sat|sun) [a-z]* [.,\ ]+ )?
    (?<first> [0-9]{1,4} | [a-z]{3,9} ) (?:st|nd|rd|th)? (?<mark> [-/.\ ] ) \ *
    (?<second> [0-9]{1,2} | [a-z]{3,9} ) (?:st|nd|rd|th)? [-/.,\ ]+
    (?<third> [0-9]{1,4} )
    (?: (?: [t,_\ ]+ | \ at\ | \ -\  )
        (?<hour> [0-9]{1,2} ) [:.] (?<minute> [0-9]{2} )
        (?: [:.] (?<seconds> [0-9]{2} (?: [.,][0-9]+ )? ) )? \ * (?: (?<half> [ap] ) \.?m\.? )?
        \ * (?<utc> z|utc|gmt )?
        (?: (?<sign> [-+] ) (?<zone_hours> [0-9]{1,2} ) :? (?<zone_minutes> [0-9]{2} )?
            (?: \ [a-z]{3,5} )? )?
    )? $"""
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_SPREADSHEET_DAYS = (29_221, 73_051)  # 1980 to 2100.
_SPREADSHEET_1970 = 25_569


def to_times(column: pl.Series, zone: str, time_format: str | None = None) -> pl.Series:
    """Times without an offset are on the clocks of `zone`."""
    if column.dtype in (pl.Datetime, pl.Date):
        return to_utc(column, zone)
    if column.dtype.is_numeric() and not time_format:
        return _from_numbers(column, zone)

    text = as_written(column)
    if not time_format and (standard := _from_iso_8601(text, zone)) is not None:
        return standard
    times = pl.repeat(None, len(text), dtype=TIME, eager=True).alias(column.name)
    unread = text.is_not_null()
    sample = text.gather_every(len(text) // _SAMPLE + 1)
    formats = [each for each in _FORMATS if _from_format(sample, "UTC", each).count()]
    for pattern in [time_format, *formats] if time_format else formats:
        times = times.fill_null(_from_format(without(text, ~unread), zone, pattern))
        unread &= times.is_null()
        if not unread.any():
            return times
    rest = without(text, ~unread)
    numbers = rest.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    times = times.fill_null(_from_numbers(numbers, zone))
    return times.fill_null(_from_spelling(without(rest, numbers.is_not_null()), zone, time_format))


def _from_iso_8601(text: pl.Series, zone: str) -> pl.Series | None:
    """By Arrow, which is many times faster than polars, if every cell is in one standard form."""
    for kind in (pa.timestamp("us", "UTC"), pa.timestamp("us")):
        with suppress(pa.ArrowInvalid):
            text.head(_SAMPLE).to_arrow().cast(kind)  # It would look at every cell before failing.
            parts = (text.slice(at, _AT_ONCE) for at in range(0, len(text), _AT_ONCE))
            times = pa.chunked_array([part.to_arrow().cast(kind) for part in parts], kind)
            return to_utc(pl.Series(text.name, times), zone)
    return None


def _from_format(text: pl.Series, zone: str, pattern: str) -> pl.Series:
    try:
        times = text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    except pl.exceptions.PolarsError, ValueError:
        problem = "and `{table}.time_format` is not a pattern such as %d/%m/%Y %H:%M"
        raise CellError(text.is_not_null(), problem) from None
    times = without(times, times.dt.year() < 100)  # `%Y` takes the 24 of 24-03-04 for a year.
    return to_utc(times, "UTC" if re.search("%s|(?<!%)Z$", pattern) else zone)


def _from_numbers(numbers: pl.Series, zone: str) -> pl.Series:
    """Epoch times in any unit, spreadsheet days and `20240304`: their sizes tell them apart."""
    if not numbers.dtype.is_integer():
        numbers = numbers.cast(pl.Float64)
    number = pl.first()
    whole = number.cast(pl.Int64, strict=False)
    exact = whole if numbers.dtype.is_integer() else number
    micros = (
        pl.when(number < 1e11)
        .then(exact * SECOND)
        .when(number < 1e14)
        .then(exact * 1000)
        .when(number < 1e17)
        .then(exact)
        .otherwise(exact // 1000)
    )
    frame = numbers.to_frame()
    epoch = frame.select(micros.round().cast(pl.Int64, strict=False).cast(TIME)).to_series()
    times = without(epoch, (numbers.cast(pl.Float64) - 1e18).abs() > 4e18)

    if (is_days := numbers.cast(pl.Float64).is_between(*_SPREADSHEET_DAYS)).any():
        days = without(numbers, ~is_days).cast(pl.Float64) - _SPREADSHEET_1970
        wall = ((days * (DAY / SECOND)).round().cast(pl.Int64) * SECOND).cast(_WALL)
        times = to_utc(wall, zone).fill_null(times)
    for digits in (8, 12, 14):
        year = numbers.cast(pl.Float64) / 10 ** (digits - 4)
        if (is_date := year.is_between(1900, 2100)).any():
            text = without(numbers, ~is_date).cast(pl.Int64).cast(pl.String).str.pad_end(14, "0")
            times = _from_format(text, zone, "%Y%m%d%H%M%S").fill_null(times)
    return times


def _from_spelling(text: pl.Series, zone: str, time_format: str | None) -> pl.Series:
    spelled = text.str.to_lowercase().str.replace_all(r"[\u00a0\u202f]", " ")
    parts = spelled.str.extract_groups(_SPELLED).struct.unnest()
    date = _date(_day_comes_first(parts, time_format))
    wall, absolute = parts.select(
        wall=date.cast(_WALL) + pl.duration(microseconds=_since_midnight()),
        absolute=pl.col("utc").is_not_null() | pl.col("sign").is_not_null(),
    )
    return to_utc(wall, "UTC").zip_with(absolute, to_utc(wall, zone))


def _number(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Int64, strict=False)


def _date(day_first: bool) -> pl.Expr:
    def month(part: str) -> pl.Expr:
        name = pl.col(part).str.head(3)
        return pl.coalesce(_number(part), name.replace_strict(_MONTHS, range(1, 13), default=None))

    first, second, third = map(_number, ("first", "second", "third"))
    century = (
        pl.when(pl.col("third").str.len_bytes() > 2)
        .then(0)
        .when(third < 69)
        .then(2000)
        .otherwise(1900)
    )
    return (
        pl.when(first.is_not_null() & (pl.col("first").str.len_bytes() == 4))
        .then(pl.format("{}-{}-{}", "first", month("second"), third))
        .when(first.is_not_null() & (second.is_null() | day_first))
        .then(pl.format("{}-{}-{}", century + third, month("second"), first))
        .otherwise(pl.format("{}-{}-{}", century + third, month("first"), second))
        .str.to_date("%Y-%m-%d", strict=False)
    )


def _since_midnight() -> pl.Expr:
    """In microseconds, less any offset from UTC."""
    hour, minute = _number("hour").fill_null(0), _number("minute").fill_null(0)
    afternoon = (pl.col("half") == "p").cast(pl.Int64)
    minutes = 60 * pl.coalesce(hour % 12 + 12 * afternoon, hour) + minute
    seconds = pl.col("seconds").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    offset = 60 * _number("zone_hours").fill_null(0) + _number("zone_minutes").fill_null(0)
    offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    micros = (minutes - offset) * MINUTE + (seconds * SECOND).round().cast(pl.Int64)
    return pl.when(minutes <= 24 * 60, minute < 60, seconds < 61).then(micros)


def _day_comes_first(parts: pl.DataFrame, time_format: str | None) -> bool:
    """One order for every date such as 3/4/2012 in a column."""
    if stated := re.match("%-?([dem])", time_format or ""):
        return stated[1] != "m"
    first, second = parts.select(_number("first"), _number("second"))
    is_open = (parts["first"].str.len_bytes() < 3) & (first > 0) & (second > 0)
    fix = "Set `{table}.time_format` to a pattern such as "
    if (short := is_open & (parts["mark"] == "-") & (parts["third"].str.len_bytes() < 4)).any():
        raise CellError(short, f'where the year could be first or last. {fix}"%y-%m-%d %H:%M"')
    fix += '"%d/%m/%Y %H:%M" or "%m/%d/%Y %H:%M"'
    day_first = is_open & first.is_between(13, 31) & second.is_between(1, 12)
    month_first = is_open & second.is_between(13, 31) & first.is_between(1, 12)
    if day_first.any() and month_first.any():
        fewer = min(day_first, month_first, key=lambda rows: rows.sum())
        raise CellError(fewer, f"but other rows have day and month the other way round. {fix}")
    if not (day_first | month_first).any() and (unsettled := is_open & (first != second)).any():
        raise CellError(unsettled, f"and no row settles whether the day or month is first. {fix}")
    return day_first.any()
