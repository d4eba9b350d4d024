"""Which rows of each view have to be computed: those of the users touched, if they can be told."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import polars as pl

from twotower_core.data.clock import DAY, to_micros
from twotower_features.materialization.changes import Basis, Computation
from twotower_features.materialization.rolling_window import RollingWindow
from twotower_features.materialization.rows import (
    Rows,
    history_rows,
    item_rows,
    popularity_rows,
    profile_rows,
)
from twotower_features.materialization.writer import Writer
from twotower_features.online.layout import history_key
from twotower_features.store.market import StoredMarket
from twotower_features.store.table import StoredTable
from twotower_features.user_ranges import EVERYONE, UserRange
from twotower_features.views import (
    ITEM_LISTING,
    ITEM_POPULARITY,
    USER_HISTORY,
    View,
    item_attributes,
    user_profile,
)

_MOST_TOUCHED = 2_000_000  # Users. Their ids are held; beyond, every shard is looked at.
_BUSIER = 3  # Those who were touched have more events than the others.


@dataclass(frozen=True)
class Planner:
    writer: Writer
    window: RollingWindow
    cutoff: datetime
    online: bool  # Only then is it known what the views were made from.

    def history(self, market: StoredMarket, name: str = USER_HISTORY.name) -> Computation:
        view, tables = replace(USER_HISTORY, name=name), market.tables
        recipe = history_key(market.spec.signature)
        basis = Basis(recipe=recipe, commit=tables.commits[-1], retractions=tables.retractions)
        touched = None
        if self.window.has_edge and (last := self._last(view, basis, market)):
            before, then = last
            touched = [_changed(market, tables.events, before.commit), _arrived(market, then)]
            if before.retractions != basis.retractions:  # They may be of expired events.
                touched.append(iter([self.window.retractions["user"]]))
        return Computation(
            view,
            partial(history_rows, market),
            *_ranges(tables.events, market.tally.users, touched),
            basis,
            market.executor,
            lambda users: (self.window.expired(users),),
        )

    def profile(self, market: StoredMarket, name: str | None = None) -> Computation:
        view = user_profile(market.spec.signature)
        view, table = replace(view, name=name or view.name), market.tables.users or StoredTable()
        basis = Basis(recipe=repr(view.features), commit=market.tables.commits[-1])
        last = self._last(view, basis, market)
        touched = [_changed(market, table, last[0].commit)] if last else None
        ranges = _ranges(table, sum(shard.rows for shard in table.shards), touched)
        return Computation(view, partial(profile_rows, market), *ranges, basis, market.executor)

    def items(self, market: StoredMarket) -> list[Computation]:
        stored, end = market.tables.catalogue, (market.end or to_micros(self.cutoff)) // DAY
        catalogue = stored.items if stored else _digest(market.items["id"].to_list())
        days = [each for each in market.tally["checksum"].items() if each[0] < end]
        views = ITEM_LISTING, item_attributes(market.spec.signature)
        return [
            *(
                self._whole(view, lambda _, view=view: item_rows(market, view), catalogue)
                for view in views
            ),
            self._whole(
                ITEM_POPULARITY, lambda _: popularity_rows(market, end * DAY), catalogue, end, days
            ),
        ]

    def _whole(self, view: View, rows: Callable[..., Rows], *inputs: object) -> Computation:
        """All of a view's rows, or none if its inputs are as they were."""
        basis = Basis(recipe=_digest((view, inputs)))
        last = self.writer.basis(view, self.cutoff) if self.online else None
        is_current = last is not None and last[0] == basis
        return Computation(view, rows, [] if is_current else [EVERYONE], is_current, basis)

    def _last(
        self, view: View, basis: Basis, market: StoredMarket
    ) -> tuple[Basis, datetime] | None:
        """What the view was last made from and when, if the store knows what has changed since."""
        last = self.writer.basis(view, self.cutoff) if self.online else None
        if last and last[0].recipe == basis.recipe and last[0].commit in market.tables.commits:
            return last
        return None


def _changed(market: StoredMarket, table: StoredTable, commit: int) -> Iterable[pl.Series]:
    return (shard.changed_since(market.storage, commit) for shard in table.shards)


def _arrived(market: StoredMarket, since: datetime) -> Iterable[pl.Series]:
    """The users with events that were still to come at a time."""
    for shard in market.tables.events.shards:
        if (shard.last_used or 0) >= to_micros(since):
            yield market.events(shard.users, ["user"], pl.col("time") >= since)["user"]


def _ranges(
    table: StoredTable, users: int, touched: list[Iterable[pl.Series]] | None
) -> tuple[list[UserRange], bool]:
    """The users to compute, in ranges no larger than a shard, and whether they are only some."""
    everyone = [shard.users for shard in table.shards], False
    if touched is None:
        return everyone
    ids = pl.Series("user", dtype=pl.String)
    for some in (each for source in touched for each in source):
        if len(ids.append(some.alias("user"))) > _MOST_TOUCHED:
            return everyone
    ids = ids.unique().sort()
    shards = len(table.shards)
    size = max(users // shards // _BUSIER if shards > 1 else len(ids), 1)
    return [UserRange.of(ids.slice(start, size)) for start in range(0, len(ids), size)], True


def _digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
