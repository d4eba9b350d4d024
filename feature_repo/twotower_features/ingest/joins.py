"""Adding the columns of one table to another."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import ROW


def joined(
    table: RawTable,
    other: RawTable,
    keys: Mapping[str, str],
    brought: list[str],
    lists: Collection[str],
) -> RawTable:
    """The table with the `brought` columns of another. Those in `lists` gather a key's rows."""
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
