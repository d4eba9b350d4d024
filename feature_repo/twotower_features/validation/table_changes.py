"""Each table as a whole, against the accepted export: its size, columns and side tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from twotower_core.spec import Spec
from twotower_features.store.staged import Export
from twotower_features.validation.columns import ColumnSummary
from twotower_features.validation.lost_events import HistoryChange
from twotower_features.validation.measures import Measure, faded
from twotower_features.validation.profile import ExportProfile

_KEPT = 0.75  # Of a table's rows.
_KEPT_IN_SIDE_TABLES = 0.85
_MOST_EMPTIED = 0.5
_SPARSE = 0.25  # A join that fills fewer events than this follows the season.
_FEW = 2  # So many items or users may change in any way.


@dataclass(frozen=True)
class TableChanges:
    """The comparison covers the tables and columns that both profiles have, with the same kind."""

    spec: Spec
    export: Export
    before: ExportProfile
    now: ExportProfile
    history: HistoryChange

    def of_table(self, table: str) -> Iterator[Measure]:
        if table not in self.before.rows or table not in self.now.rows:
            return
        if table != "events":
            due, now = self._rows_due(table), self.now.rows[table]
            least = max(ceil(min(_KEPT * due, due - _FEW)), 0)
            detail = f"found {now:,.0f} rows, and expected at least {least:,} of {due:,.0f}"
            yield Measure(table, "the table has not shrunk", now, detail, least=least)
        for name, before, column in self._shared_columns(table):
            for change in before.changes_to(column, _MOST_EMPTIED):
                title = f"`{name}` {change.respect}"
                yield Measure(table, title, change.size, change.detail, most=change.limit)
            yield from self._side_table(table, name, before, column)

    def kinds(self) -> Iterator[Measure]:
        if not self.spec.events.kind or self.before.weighted_kinds == []:
            return
        counts = dict(self.export.sample.events["kind"].value_counts().rows())
        for kind in filter(None, map(self.spec.events.kind_named, self.before.kinds)):
            count, name = counts.get(kind, 0), f"the kind `{kind}` has not vanished"
            detail = f"found {count:,} events, and it was a common kind"
            yield Measure("events", name, count, detail, least=1)

    def carried(self) -> ExportProfile:
        """The new profile, which still answers for the losses that were tolerated.

        The catalogue's size does not: items are delisted for good, and a catalogue that has lost
        items still in use shows in the newest events.
        """
        profile, days = self.now.model_copy(deep=True), self.history.days_on
        profile.changed_at, profile.delisted = self.before.changed_at, self.before.delisted
        if "users" in profile.rows and "users" in self.before.rows:
            rows = profile.rows["users"]
            profile.rows["users"] = faded(rows, self._rows_due("users") - rows, days)
        for table, columns in profile.columns.items():
            for name, before, now in self._shared_columns(table):
                if now.entries is not None and (due := self._entries_due(table, before)):
                    columns[name].entries = faded(now.entries, due - now.entries, days)
        if profile.reach:
            profile.reach = profile.reach.after(self.before.reach, days)
        return profile

    def _shared_columns(self, table: str) -> Iterator[tuple[str, ColumnSummary, ColumnSummary]]:
        earlier = self.before.columns.get(table, {})
        for name, now in self.now.columns[table].items():
            if (before := earlier.get(name)) and before.kind in (now.kind, None):
                yield name, before, now

    def _rows_due(self, table: str) -> float:
        return self.before.rows[table] - (self.history.erased if table == "users" else 0)

    def _entries_due(self, table: str, before: ColumnSummary) -> float:
        """For each row. New items and users may not be in a side table yet."""
        if table == "events":
            return before.entries or 0
        return (before.entries or 0) * min(self._rows_due(table) / max(self.now.rows[table], 1), 1)

    def _side_table(
        self, table: str, name: str, before: ColumnSummary, now: ColumnSummary
    ) -> Iterator[Measure]:
        """What hours, shelves or a join give each row, which falls when their file loses rows."""
        subjects = {"hours": "the opening hours have", "groups": "the shelves have"}
        if path := self.export.joined(table).get(name):
            subjects[name] = f"the join with {path} for `{name}` has"
        is_sparse = table == "events" and before.filled < _SPARSE
        if name not in subjects or is_sparse or not before.entries or now.entries is None:
            return
        due, holders = self._entries_due(table, before), max(before.holders, 1)
        spared = _FEW + (self.history.erased if table == "users" else 0)
        chance = 2 * ((1 - before.filled) / holders) ** 0.5 if table == "events" else 0
        least = due * min(_KEPT_IN_SIDE_TABLES, 1 - spared / holders - chance)
        each = table.removesuffix("s")
        detail = f"found {now.entries:,.2f} entries per {each}, and had {before.entries:,.2f}"
        yield Measure(table, f"{subjects[name]} not lost rows", now.entries, detail, least=least)
