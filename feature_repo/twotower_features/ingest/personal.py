"""Which cells identify a user. No message quotes them, since the user may be erased later."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from twotower_core.spec import Spec, tables
from twotower_features.ingest.sections import keyed_joins, sections
from twotower_features.ingest.sources.headers import squashed


@dataclass(frozen=True)
class PersonalColumns:
    """What one table holds of users."""

    ids: frozenset[str] = frozenset()  # The columns of user ids.
    others: frozenset[str] = frozenset()  # Search text, sessions, and the keys of joins.
    rows_are_personal: bool = False  # True of events, profiles and the tables joined to them.

    def __contains__(self, column: str) -> bool:
        return squashed(column) in map(squashed, self.ids | self.others)


def personal_columns(spec: Spec) -> dict[str, PersonalColumns]:
    """Each table's personal columns, by the key at which the spec describes the table."""
    return {
        key: columns
        for name, section in sections(spec).items()
        for key, columns in _with_joins(spec, name, section)
    }


def _with_joins(
    spec: Spec, key: str, section: tables.Table
) -> Iterator[tuple[str, PersonalColumns]]:
    personal = section is not spec.items
    ids = _ids_in(spec, section)
    others = {spec.events.query, spec.events.session} if section is spec.events else set()
    joined = {}
    for join_key, join in keyed_joins(key, section).items():
        known = _ids_in(spec, join)
        linked = {
            ours: theirs for ours, theirs in join.keys.items() if ours in ids or theirs in known
        }
        ids |= set(linked)
        joined[join_key] = known | set(linked.values())
        if personal:
            others |= {*join.keys, *join.keys.values()} - {spec.events.item}
    for name, sql in reversed(section.compute.items()):  # And what those are made from.
        if name in ids | others:
            others |= {"".join(each) for each in re.findall(r'"([^"]+)"|([\w.]+)', sql)}
    private = frozenset(filter(None, others))
    yield key, PersonalColumns(frozenset(ids), private, personal)
    for join_key, known in joined.items():
        yield join_key, PersonalColumns(frozenset(known), private, personal)


def _ids_in(spec: Spec, source: tables.Source) -> set[str]:
    is_profiles = spec.users and (source.path, source.sql) == (spec.users.path, spec.users.sql)
    return {spec.events.user, *([spec.users.id] if spec.users and is_profiles else [])}
