"""The columns that a part of the spec names."""

import polars as pl

from twotower_core.spec import tables
from twotower_core.spec.signature import KindName, Kinds, Location
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.values.cells import to_labels
from twotower_features.ingest.values.codes import Coded


def named(key: str, section: tables.Source, *parts: str) -> dict[str, str]:
    """The columns that some keys of a section name, each with that key's full name."""
    names = {}
    for part in parts:
        match getattr(section, part):
            case str(column):
                names[column] = f"{key}.{part}"
            case dict(columns):
                names |= dict.fromkeys(columns, f"{key}.{part}")
            case Location() | tables.Listed() | Kinds() as nested:
                for inner, column in nested.model_dump(
                    exclude={"weights"}, exclude_none=True
                ).items():
                    names[column] = f"{key}.{part}.{inner}"
    return names


def dataset_columns(section: tables.Table) -> dict[str, str]:
    """The optional columns of a `Dataset` that a section's own columns fill, with those."""
    keys = ("session", "value", "query", "group", "label", "radius_km", "available", "groups")
    sources = {key: getattr(section, key, None) for key in keys}
    if location := getattr(section, "location", None):
        sources["lat"] = location.lat
    if listed := getattr(section, "listed", None):
        sources["listed_from"] = listed.since
    sources |= zip(section.feature_columns, section.features, strict=True)
    return {column: source for column, source in sources.items() if isinstance(source, str)}


def tag_columns(section: tables.Table) -> list[str]:
    return [name for name, kind in section.features.items() if kind == "tags"]


def read_features(table: RawTable, section: tables.Table) -> dict[str, pl.Series | Coded]:
    """The features, under the names that they have in a `Dataset`."""
    features = (_feature(table, name, kind) for name, kind in section.features.items())
    return dict(zip(section.feature_columns, features, strict=True))


def warn_of_empty(table: RawTable) -> None:
    for column in table.columns:
        if not table.raw[column].count():
            table.rejects.warnings.append(f"`{column}` is empty in every row of {table.key}.")


def _feature(table: RawTable, column: str, kind: KindName) -> pl.Series | Coded:
    if kind == "category":
        _warn_of_look_alikes(table, column, categories := table.coded(column, to_labels))
        return categories
    feature = table.feature(column, kind)
    if kind == "tags":
        _warn_of_unsplit_tags(table, feature)
    return feature


def _warn_of_look_alikes(table: RawTable, column: str, categories: Coded) -> None:
    folded = categories.values.str.normalize("NFKC").str.to_lowercase()
    if (alike := folded.is_duplicated()).any():
        pair = (folded == folded.filter(alike)[0]).arg_true().head(2)
        first, second = (table.quote(column, name) for name in categories.values[pair])
        table.rejects.warnings.append(
            f"{table.cite(categories.codes == pair[1])}: `{column}` has both {first} and "
            f"{second}, which differ only in case or form and count as two categories."
        )


def _warn_of_unsplit_tags(table: RawTable, tags: pl.Series) -> None:
    """Where no cell has two tags, and the words of some are the tags of others."""
    if table.raw[tags.name].dtype != pl.String or (tags.list.len() > 1).any():
        return
    alone = tags.list.first()
    words = alone.str.split(" ")
    has_tag = words.list.eval(pl.element().is_in(pl.lit(alone.unique().implode()))).list.any()
    if (unsplit := has_tag & (words.list.len() > 1)).any():
        table.rejects.warnings.append(
            f"{table.cite(unsplit, tags.name)}, which is read as one tag. If each word is one, "
            f"give `{table.key}.compute` the column as string_split(\"{tags.name}\", ' ')."
        )
