"""The tables that a spec describes, by the keys at which it describes them."""

from twotower_core.spec import Spec, tables


def sections(spec: Spec) -> dict[str, tables.Table]:
    """Those of `events`, `items` and `users` for which the spec has a table."""
    named = {"events": spec.events, "items": spec.items, "users": spec.users}
    return {key: section for key, section in named.items() if section and section.path}


def keyed_joins(key: str, section: tables.Source) -> dict[str, tables.Join]:
    """A table's joins, by the key at which the spec describes each."""
    joins = section.joins if isinstance(section, tables.Table) else ()
    return {
        f"{key}.join" + (f".{number}" if len(joins) > 1 else ""): join
        for number, join in enumerate(joins, 1)
    }
