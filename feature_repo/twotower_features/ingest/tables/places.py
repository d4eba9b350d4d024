"""Coordinates, and the usual ways in which they are wrong."""

import polars as pl
from tzfpy import get_tz

from twotower_core.errors import InputError
from twotower_core.spec.signature import Location
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.values.cells import as_written, without

_OPEN_SEA_DEGREES = 4  # No land lies this near (0, 0), where radians and scaled values fall.
_PLACES_LOOKED_UP = 500
_UNKNOWN = "The place is read as unknown."
POINT = r"""(?ix) ^ (?: \[ | (?: srid=4326; )? point \s* z? \s* \( ) \s* "?
    (?<lon> -?[0-9.]+ (?:e-?[0-9]+)? ) [\s,"]+ (?<lat> -?[0-9.]+ (?:e-?[0-9]+)? )
    [-0-9.\s,"]* [\])] $"""
_NO_POINT = r"(?i)^(\[[\s,nul]*\]|point empty)$"


def read_places(table: RawTable, location: Location) -> dict[str, pl.Series]:
    """`lat` and `lon` in degrees, both null where the place is unknown or impossible."""
    columns = tuple(dict.fromkeys([location.lat, location.lon]))
    if len(columns) == 1:
        lat, lon = _pairs(table, location.lat)
        swapped = f"A pair is read as [longitude, latitude]. {_advice(table, location.lat)}"
    else:
        lat, lon = (_degrees(table, column) for column in columns)
        swapped = f"Are `{location.lat}` and `{location.lon}` swapped?"
    not_degrees = (
        f"These coordinates are not degrees: convert them, or leave out `{table.key}.location`."
    )

    if (zero := (lat == 0) & (lon == 0)).any():
        table.rejects.warnings.append(
            f"{table.cite(zero, *columns)}. (0, 0) is read as an unknown place. "
            f"({zero.sum():,} of {len(table):,} rows)"
        )
    unknown = zero | lat.is_null() | lon.is_null()
    lat, lon = without(lat, unknown), without(lon, unknown)

    near_zero = (lat.abs() < _OPEN_SEA_DEGREES) & (lon.abs() < _OPEN_SEA_DEGREES)
    if 2 * near_zero.sum() > lat.count():
        raise InputError(
            f"{table.cite(near_zero, *columns)}, in the open sea near (0, 0) like most rows. "
            + not_degrees
        )
    if (outside := (lat.abs() > 90) | (lon.abs() > 180)).any():
        fits_swapped = (lat.abs() <= 180) & (lon.abs() <= 90)
        cause = swapped if fits_swapped.filter(outside)[0] else not_degrees
        problem = f"{table.cite(outside, *columns)}, outside -90..90 and -180..180. {cause}"
        table.doubt(outside, lat.count(), problem, _UNKNOWN)
        lat, lon = without(lat, outside), without(lon, outside)
    _look_for_swaps(table, lat, lon, columns, swapped)
    return {"lat": lat, "lon": lon}


def _pairs(table: RawTable, column: str) -> tuple[pl.Series, pl.Series]:
    """The latitudes and longitudes in a column of points, as GeoJSON and WKT write them."""
    raw = table.raw[column]
    if isinstance(raw.dtype, pl.List | pl.Array) and raw.dtype.inner.is_numeric():
        raw = "[" + raw.cast(pl.List(pl.String)).list.join(",", ignore_nulls=False) + "]"
    text = as_written(raw)
    lon, lat = text.str.extract_groups(POINT).struct.unnest().cast(pl.Float64, strict=False)
    if (unread := lat.is_null() & ~text.str.contains(_NO_POINT)).any():
        problem = f"{table.cite(unread, column)}, which is not [longitude, latitude] or a POINT."
        table.doubt(unread, text.count(), f"{problem} {_advice(table, column)}", _UNKNOWN)
    return lat, lon


def _advice(table: RawTable, column: str) -> str:
    is_list = table.raw[column].dtype.is_nested()
    first = f'"{column}"[1]' if is_list else f"trim(split_part(\"{column}\", ',', 1), '()[] ')"
    return f"Otherwise take it apart in `{table.key}.compute`: its first number is {first}."


def _degrees(table: RawTable, column: str) -> pl.Series:
    """Degrees have no thousands, so a comma is a decimal mark."""
    raw = table.raw[column]
    sample = raw.drop_nulls().gather_every(raw.count() // _PLACES_LOOKED_UP + 1)
    if (pairs := as_written(raw.head(_PLACES_LOOKED_UP)).str.contains(POINT)).any():
        raise InputError(
            f"{table.cite(pairs, column)}, a pair. Name that column as both `lat` and `lon`."
        )
    commas = as_written(sample).str.contains(",", literal=True).sum()
    return table.numbers(column, "," if 2 * commas > sample.count() else ".")


def _look_for_swaps(
    table: RawTable, lat: pl.Series, lon: pl.Series, columns: tuple[str, ...], swapped: str
) -> None:
    """A swap that stays within range mostly lands at sea or in Antarctica."""
    places = pl.DataFrame({"lat": lat, "lon": lon}).with_row_index().drop_nulls()
    places = places.gather_every(places.height // _PLACES_LOOKED_UP + 1)
    adrift = [
        row
        for row, north, east in places.rows()
        if not _is_inhabited(north, east) and abs(east) <= 90 and _is_inhabited(east, north)
    ]
    if adrift:
        rows = pl.int_range(len(table), eager=True).is_in(adrift)
        problem = (
            f"{table.cite(rows, *columns)}, which is at sea or in Antarctica, "
            f"and on land the other way round. {swapped}"
        )
        if 2 * len(adrift) > places.height:
            raise InputError(problem)
        table.rejects.warnings.append(problem)


def _is_inhabited(lat: float, lon: float) -> bool:
    return lat > -60 and not (get_tz(lon, lat) or "Etc/").startswith("Etc/")
