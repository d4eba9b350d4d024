"""The tables with one row for each id: the catalogue and the users' profiles."""

from dataclasses import dataclass

import polars as pl

from twotower_core.errors import InputError
from twotower_core.spec.tables import Groups, Items, Users
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, ROW
from twotower_features.ingest.tables.columns import named, read_features, tag_columns, warn_of_empty
from twotower_features.ingest.tables.opening_hours import load_hours, to_timetables
from twotower_features.ingest.tables.places import read_places
from twotower_features.ingest.values.cells import to_labels


@dataclass(frozen=True)
class ItemTable:
    items: pl.DataFrame
    left_out: pl.Series  # The ids that `items.where` dropped.


def user_assembly(loader: Loader, users: Users) -> Assembly:
    columns = named("users", users, "id", "features")
    return Assembly(loader, "users", users, columns, lists=tag_columns(users))


def clean_users(users: Users, table: RawTable) -> pl.DataFrame:
    """Some sound rows of profiles with their `FILE` and `ROW`, in order of `user`."""
    table = table.add(user=table.ids(users.id))
    table = table.reject(table.clean["user"].is_null(), "with no id")
    table.rejects.assert_accounted_for(table.key, used=len(table))
    warn_of_empty(table)
    rows = table.add(**read_features(table, users)).decoded()
    return rows.hstack(table.raw.select(FILE, ROW)).sort("user")


def read_items(loader: Loader, items: Items) -> ItemTable:
    shelves = [items.groups] if isinstance(items.groups, str) else []
    parts = ("id", "location", "radius_km", "available", "listed", "groups", "label", "features")
    columns = named("items", items, *parts)
    rows = Assembly(loader, "items", items, columns, lists=[*tag_columns(items), *shelves]).whole()
    skipped = [each for each in loader.rejects.entries if each.table == "items" and not each.fault]
    left_out = pl.concat([rows.raw[items.id].clear(), *(each.rows[items.id] for each in skipped)])
    catalogue = _attributes(_one_row_each(rows, items.id, *shelves), items)

    if items.groups:
        if isinstance(items.groups, Groups):
            members = _read_groups(loader, items.groups, catalogue["id"])
        else:
            members = rows.add(id=rows.ids(items.id), groups=rows.tags(items.groups)).clean
            members = members.explode("groups").drop_nulls()
        groups = members.group_by("id").agg(pl.col("groups").unique().sort())
        catalogue = catalogue.join(groups, on="id", how="left")
    if items.hours:
        hours = _about(load_hours(loader, items.hours), items.hours.item, catalogue["id"])
        catalogue = catalogue.join(to_timetables(hours, items.hours), on="id", how="left")
        if count := catalogue["hours"].null_count():
            loader.rejects.warnings.append(
                f"{count:,} of {catalogue.height:,} items have no hours, and count as always open."
            )
    return ItemTable(catalogue, to_labels(left_out))


def _attributes(table: RawTable, items: Items) -> pl.DataFrame:
    columns = read_features(table, items)
    if items.label:
        columns["label"] = table.text(items.label)
    if items.location:
        columns |= read_places(table, items.location)
    if items.radius_km:
        columns["radius_km"] = _radii(table, items.radius_km)
    if items.available:
        columns["available"] = table.flags(items.available)
    if items.listed and items.listed.since:
        columns["listed_from"] = table.times(items.listed.since)
    if items.listed and items.listed.until:
        columns["listed_until"] = table.times(items.listed.until)
    return table.add(**columns).decoded()


def _one_row_each(table: RawTable, column: str, *may_differ: str) -> RawTable:
    """Of rows with the same id the last one counts, as the newest."""
    table = table.add(id=table.ids(column))
    table = table.reject(table.clean["id"].is_null(), "with no id")
    if table.clean["id"].n_unique() < len(table):
        rows = table.raw.drop(FILE, ROW, *(set(may_differ) - {column})).to_struct()
        table = table.skip(~rows.is_last_distinct(), "with a duplicate of another row")
        advice = "The last row with an id is the one that counts."
        earlier = ~table.clean["id"].is_last_distinct()
        table = table.reject(earlier, "with a duplicate id", column, advice=advice)
    table.rejects.assert_accounted_for(table.key, used=len(table))
    warn_of_empty(table.settle())
    return table


def _radii(table: RawTable, radius_km: float | str) -> pl.Series:
    if not isinstance(radius_km, str):
        return pl.repeat(radius_km, len(table), eager=True)
    radii = table.numbers(radius_km)
    if (unusable := radii <= 0).any():
        problem = f"{table.cite(unusable, radius_km)}, and a radius must be above 0."
        problem += " If it means no limit, list it under `items.missing`."
        table.doubt(unusable, radii.count(), problem, "Such items reach nobody.")
    return radii.clip(0)


def _read_groups(loader: Loader, groups: Groups, ids: pl.Series) -> pl.DataFrame:
    columns = named("items.groups", groups, "item", "group")
    table = Assembly(loader, "items.groups", groups, columns).whole()
    table = table.add(groups=table.ids(groups.group))
    table = table.reject(table.clean["groups"].is_null(), "with no group")
    return _about(table, groups.item, ids).clean


def _about(table: RawTable, column: str, ids: pl.Series) -> RawTable:
    """The rows of a side table that are about items in the catalogue."""
    table = table.add(id=table.ids(column))
    table = table.reject(table.clean["id"].is_null(), "with no item")
    unknown = ~table.clean["id"].is_in(ids.implode())
    if len(table) and unknown.all():
        raise InputError(
            f"No item in {table.path} is in the catalogue, whose ids look like "
            f"`{ids[0]}`. {table.cite(unknown, column)}. Check `{table.key}.item`."
        )
    return table.skip(unknown, "with an item that is not in the catalogue").settle()
