"""A table as its part of the spec describes it: loaded, joined, and filtered by `where`."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from twotower_core.errors import InputError
from twotower_core.spec import tables
from twotower_features.ingest.loader import Loader, require
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import ROW
from twotower_features.ingest.sections import keyed_joins
from twotower_features.ingest.where import Condition


def assemble(
    loader: Loader,
    key: str,
    source: tables.Source,
    columns: Mapping[str, str],
    *,
    optional: Collection[str] = (),
    lists: Collection[str] = (),
) -> RawTable:
    """`columns` maps each name to the spec key that asks for it.

    A column comes from the first table that has it. Those in `lists` may have several rows for
    each key of a join, which become one list.
    """
    condition = Condition.parse(f"{key}.where", source.where) if source.where else None
    needed = dict.fromkeys(condition.columns if condition else (), f"{key}.where") | dict(columns)
    joins = keyed_joins(key, source)
    wanted = [*needed, *optional, *(name for join in joins.values() for name in join.keys)]
    table, joined = loader.load(key, source, dict.fromkeys(wanted)), []
    for join_key, join in joins.items():
        require(dict.fromkeys(join.keys, f"{join_key}.using"), table)
        lacking = [name for name in dict.fromkeys(wanted) if name not in table]
        using = dict.fromkeys(join.keys.values(), f"{join_key}.using")
        other = assemble(loader, join_key, join, using, optional=lacking).settle()
        brought = [name for name in lacking if name in other]
        table = _join(table, other, join.keys, brought, lists)
        loader.joined.update({(key, name): other.path for name in brought})
        joined.append(other)
    require(needed, table, *joined)
    return condition.apply(table) if condition and len(table) else table


def _join(
    table: RawTable,
    other: RawTable,
    keys: Mapping[str, str],
    brought: list[str],
    lists: Collection[str],
) -> RawTable:
    path = other.path
    if not brought:
        table.rejects.warnings.append(
            f"`{other.key}` adds nothing: {path} has no column that the spec names "
            f"and {table.path} lacks."
        )
        return table
    on = [f"\0key {number}" for number in range(len(keys))]
    ours = pl.DataFrame({at: table.ids(name) for at, name in zip(on, keys, strict=True)})
    theirs = pl.DataFrame(
        {at: other.ids(name) for at, name in zip(on, keys.values(), strict=True)}
        | {name: other.tags(name) if name in lists else other.raw[name] for name in brought}
    )
    single = [name for name in brought if name not in lists]
    if single:
        _refuse_conflicts(other, theirs, on, single, list(keys.values()))
    gathered = [pl.col(name).explode().drop_nulls() for name in brought if name in lists]
    theirs = theirs.group_by(on).agg(
        *(pl.first(name) for name in single), *gathered, pl.first(on[0]).alias(ROW)
    )
    found = ours.join(theirs, on=on, how="left", maintain_order="left")

    if (unmatched := found[ROW].is_null()).any():
        problem = f"{table.cite(unmatched, *keys)}, which no row of {path} has."
        if unmatched.all():
            raise InputError(f"{problem} Nor does any other row match: check `{other.key}.using`.")
        table.rejects.warnings.append(
            f"{problem} The joined cells are empty. ({unmatched.sum():,} of {len(table):,} rows)"
        )
    return replace(table, raw=table.raw.hstack([found[name] for name in brought]))


def _refuse_conflicts(
    other: RawTable, theirs: pl.DataFrame, on: list[str], single: list[str], keys: list[str]
) -> None:
    conflicts = theirs.select(
        pl.struct(on).is_first_distinct().not_()
        & pl.struct(*on, *single).is_first_distinct()
        & pl.all_horizontal(pl.col(on).is_not_null())
    ).to_series()
    if conflicts.any():
        raise InputError(
            f"{other.cite(conflicts, *keys)}, a duplicate key: an earlier row has it too, with "
            f"other values of {', '.join(f'`{name}`' for name in single)}. A join takes one row "
            f"for each key, except for `tags`. Add a column to `{other.key}.using`, or choose "
            f"rows with `{other.key}.where`."
        )
