"""A table as its part of the spec describes it: filled down, joined, computed and filtered."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from twotower_core.spec import tables
from twotower_features.ingest.baskets import goes_with, one_row_for_each_item
from twotower_features.ingest.expressions import Expression
from twotower_features.ingest.fill_down import (
    continuation_rows,
    filled,
    implied_fill,
    question_partial_orders,
)
from twotower_features.ingest.joins import joined
from twotower_features.ingest.loader import Loader, require
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sections import keyed_joins
from twotower_features.ingest.sources.headers import squashed
from twotower_features.ingest.values.cells import trimmed


@dataclass(frozen=True)
class _Computation:
    names: list[str]  # The spellings by which its column is asked for.
    expression: Expression


@dataclass(frozen=True)
class Assembly:
    """How to make a table of a source's rows, or of any stretch of them."""

    loader: Loader
    key: str
    source: tables.Source
    columns: Mapping[str, str]  # Each name, with the spec key that asks for it.
    optional: Collection[str] = ()
    lists: Collection[str] = ()  # These may have several rows for a join's key, as one list.

    @property
    def to_read(self) -> list[str]:
        """The columns to take from the source. One comes from the first table that has it."""
        return list(dict.fromkeys([*self._computations[1], *self._to_fill]))

    @property
    def spans_rows(self) -> bool:
        """Whether a row is read with the help of others, so that all must be read together."""
        expressions = [*(each.expression for each in self._computations[0]), self._where]
        return bool(self.source.fill_down) or any(each and each.spans_rows for each in expressions)

    def whole(self) -> RawTable:
        return self.of(self.loader.load(self.key, self.source, self.to_read))

    def of(self, table: RawTable) -> RawTable:
        """Some rows of `to_read`: filled down, joined, computed and filtered."""
        loader, key, source, where = self.loader, self.key, self.source, self._where
        pending, wanted = list(self._computations[0]), self._computations[1]
        require(self._to_fill, table)
        table = _filled_down(table, self.to_read, pending)
        table, others = _computed(table, pending), []
        for join_key, join in keyed_joins(key, source).items():
            require(dict.fromkeys(join.keys, f"{join_key}.using"), table)
            table = _itemized(table, pending, join.keys)
            lacking = [name for name in wanted if name not in table]
            if join_key not in loader.join_tables:
                using = dict.fromkeys(join.keys.values(), f"{join_key}.using")
                assembly = Assembly(loader, join_key, join, using, lacking)
                loader.join_tables[join_key] = assembly.whole().settle()
            other = loader.join_tables[join_key]
            brought = [name for name in lacking if name in other]
            table = _computed(joined(table, other, join.keys, brought, self.lists), pending)
            loader.joined.update({(key, name): other.path for name in brought})
            others.append(other)
        inputs = {name: each.expression.key for each in pending for name in each.expression.columns}
        require(inputs | self._needed, table, *others)
        if where and isinstance(source, tables.Events) and not source.fill_down:
            question_partial_orders(table, source, where.columns)
        table = _itemized(table, pending)
        return where.filter(table) if where and len(table) else table

    @cached_property
    def _where(self) -> Expression | None:
        sql = self.source.where
        return Expression.parse(f"{self.key}.where", sql, is_condition=True) if sql else None

    @property
    def _needed(self) -> dict[str, str]:
        tested = self._where.columns if self._where else ()
        return dict.fromkeys(tested, f"{self.key}.where") | dict(self.columns)

    @property
    def _to_fill(self) -> dict[str, str]:
        fill = self.source.fill_down
        return dict.fromkeys([*fill.by, *fill.columns] if fill else (), f"{self.key}.fill_down")

    @cached_property
    def _computations(self) -> tuple[list[_Computation], list[str]]:
        """Those that are needed, in order, and the columns to read for them and for the rest."""
        joins = keyed_joins(self.key, self.source).values()
        asked = [*self._needed, *self.optional, *(name for join in joins for name in join.keys)]
        needed: list[_Computation] = []
        for name, sql in reversed(self.source.compute.items()):
            expression = Expression.parse(f"{self.key}.compute.{name}", sql)
            if names := [each for each in asked if squashed(each) == squashed(name)]:
                needed.insert(0, _Computation(names, expression))
                asked = [*(each for each in asked if each not in names), *expression.columns]
            else:
                unused = f"`{expression.key}` is unused: no other key names it."
                self.loader.rejects.warnings.append(unused)
        return needed, list(dict.fromkeys(asked))


def _computed(table: RawTable, pending: list[_Computation]) -> RawTable:
    """The table with each column whose inputs it now has. Those are taken out of `pending`."""
    waiting: set[str] = set()
    for computation in list(pending):
        expression = computation.expression
        if all(name in table and name not in waiting for name in expression.columns):
            table = _itemized(table, pending, expression.columns)
            values = dict.fromkeys(computation.names, trimmed(expression.evaluate(table)))
            table = replace(table, raw=table.raw.with_columns(**values))
            pending.remove(computation)
        else:
            waiting.update(computation.names)
    return table


def _itemized(
    table: RawTable, pending: list[_Computation], needed: Collection[str] | None = None
) -> RawTable:
    """Events with a row for each item, unless none of the `needed` columns is an item's.

    What is computed or joined until then is the whole basket's.
    """
    events = table.source
    if not isinstance(events, tables.Events) or any(events.item in each.names for each in pending):
        return table
    if needed is not None and not any(goes_with(name, events.item) for name in needed):
        return table
    is_computed = any(events.value in each.names for each in pending)
    return one_row_for_each_item(table, events.item, None if is_computed else events.value)


def _filled_down(
    table: RawTable, wanted: Collection[str], computed: list[_Computation]
) -> RawTable:
    source, by = table.source, table.continued_by
    fill = source.fill_down or _implied(table, computed)
    groups = fill.by if fill else [by] if by else []
    if groups and isinstance(source, tables.Items) and source.id in table:
        is_extra = continuation_rows(table, groups) & table.raw[source.id].is_null()
        if not (fill and source.id in fill.columns):  # Such as a product's further images.
            table = table.skip(is_extra, "with no id, continuing the row above")
    if fill:
        table = filled(table, fill)
    if fill and not source.fill_down:
        table.rejects.warnings.append(
            f"{table.path} has rows that continue the one above, with the same `{by}`. Their empty "
            f"{', '.join(f'`{name}`' for name in fill.columns)} are filled from it. "
            f"Set `{table.key}.fill_down` to choose the columns."
        )
    return replace(table, raw=table.raw.drop(by)) if by and by not in wanted else table


def _implied(table: RawTable, computed: list[_Computation]) -> tables.FillDown | None:
    match source := table.source:
        case tables.Events():  # An order's total counts once.
            sums = [each.expression for each in computed if source.value in each.names]
            once = [source.value or "", *(name for each in sums for name in each.columns)]
            return implied_fill(table, once=once, alike=[source.user, source.time])
        case tables.Items():
            return implied_fill(table, id_column=source.id)
    return None
