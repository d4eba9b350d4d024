"""An export, the user's tables at one time, as it is staged in the store: with what was found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from twotower_core.data.clock import to_datetime
from twotower_core.data.dataset import EVENTS, USERS, Dataset, conform
from twotower_core.spec.tables import Table
from twotower_features.ingest.personal import personal_columns
from twotower_features.ingest.plausibility import out_of_reach
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, ROW, Count, Notes, Rejects, settle, summed
from twotower_features.ingest.sections import sections
from twotower_features.ingest.summary import DataSummary
from twotower_features.ingest.tables.catalogue_match import UNLISTED, set_aside_unlisted
from twotower_features.ingest.tables.columns import dataset_columns
from twotower_features.store.market import StoredMarket
from twotower_features.store.states import State, in_state
from twotower_features.store.table import StoredTable
from twotower_features.store.tally import Tally

# Why a stored row is set aside, by table and state.
REASONS = {
    "events": {
        State.DELISTED: UNLISTED,
        State.LEFT_OUT: "with an item left out by `items.where`",
        State.DUPLICATE: "with a duplicate of an earlier event",
    },
    "users": {
        State.DUPLICATE: "with a duplicate of another row",
        State.REPLACED: "with a duplicate id",
    },
}


@dataclass(frozen=True)
class Export:
    market: StoredMarket
    summary: DataSummary
    sample: Dataset  # All items, and the events and the profiles of users drawn at random.
    delisted: pl.DataFrame  # The `user`, `item` and `time` of their events with other items.
    is_extra: bool = False  # Read for an earlier release, beside the spec's own reading.

    @classmethod
    def of(cls, market: StoredMarket, listed: Rejects) -> Export:
        """Sum up staged tables, or stop if too much is faulty. `listed` is given more rows."""
        spec, tables, storage = market.spec, market.tables, market.storage
        notes = [tables.catalogue.notes] if tables.catalogue else []
        profiles = pl.DataFrame(schema={"user": pl.String, "draw": pl.UInt32})
        if tables.users and spec.users:
            rows = tables.users.read_sample(storage)
            notes.append(_review(market, "users", spec.users, tables.users, rows, listed))
            profiles = rows.filter(in_state(State.USED))
        rows = tables.events.read_sample(storage)
        notes.append(_review(market, "events", spec.events, tables.events, rows, listed))

        sample = Dataset(
            conform(rows.filter(in_state(State.USED)), EVENTS, spec.events.feature_columns),
            market.items,
            conform(profiles.rename({"user": "id"}), USERS, spec.user_features),
        )
        warnings = [warning for each in notes for warning in each.warnings]
        users = rows["user"].rle().struct.field("value")
        if tables.users and not profiles["user"].is_in(users.implode()).any():
            warnings.append(
                "No user with events has a profile. Ids must be written alike in `events.user` and "
                "`users.id`, with their leading zeros."
            )
        share = out_of_reach(spec, sample, warnings)
        times, counts = tables.events.sources.times, Counter[str]()
        assert times and times.first and times.last
        for count in (count for each in notes for count in each.set_aside):
            counts[f"{count.table}: {count.reason}"] += count.rows
        summary = DataSummary(
            events=market.tally.rows(State.USED),
            users=market.tally.users,
            items=market.items.height,
            first_event=to_datetime(times.first),
            last_event=to_datetime(times.last),
            set_aside=dict(counts),
            out_of_reach=share,
            warnings=list(dict.fromkeys(warnings)),
        )
        delisted = rows.filter(in_state(State.DELISTED)).select("user", "item", "time")
        return cls(market, summary, sample, delisted)

    @cached_property
    def rows(self) -> dict[str, int]:
        """How many each of the spec's tables has."""
        market, users = self.market, self.market.tables.users
        counts = {"events": self.summary.events, "items": self.summary.items}
        counts["users"] = users.read_tally(market.storage).rows(State.USED) if users else 0
        return {table: counts[table] for table in sections(market.spec)}

    @property
    def withheld(self) -> int:
        """How many events were left out as erased or retracted."""
        return self.market.tally.rows(State.RETRACTED) + self.market.tables.events.sources.erased

    def joined(self, table: str) -> dict[str, str]:
        """The path that each of a table's joined columns comes from, by its name in a `Dataset`."""
        tables = self.market.tables
        paths = {
            "events": tables.events.sources.joined,
            "users": tables.users.sources.joined if tables.users else {},
            "items": tables.catalogue.joined if tables.catalogue else {},
        }[table]
        columns = dataset_columns(sections(self.market.spec)[table])
        return {column: paths[source] for column, source in columns.items() if source in paths}


def _review(
    market: StoredMarket,
    key: str,
    section: Table,
    table: StoredTable,
    sample: pl.DataFrame,
    listed: Rejects,
) -> Notes:
    """A table's notes, with the rows that the store sets aside. Those of a sample are cited."""
    rejects = _set_aside(market, key, section, table, sample)
    tally = table.read_tally(market.storage)
    listed.list_rows_of(rejects.entries)
    found = rejects.notes()
    stored = summed(_scaled(key, found.set_aside, tally))
    counts = [*table.sources.set_aside, *stored]
    usable = tally.rows(State.USED, State.RETRACTED) + table.sources.erased
    sound = usable + sum(count.rows for count in stored if not count.fault)
    # A table whose users have all been erased is no fault.
    faults = settle(key, section, counts, max(sound, 1) if usable or not stored else 0)
    return Notes(set_aside=counts, warnings=[*found.warnings, *table.sources.warnings, *faults])


def _scaled(key: str, sampled: list[Count], tally: Tally) -> Iterator[Count]:
    """All the rows that the store sets aside, with a sample's share of them as faults."""
    for state, reason in REASONS[key].items():
        own, rest = [each for each in sampled if each.reason == reason], tally.rows(state)
        if fault := next((each for each in own if each.fault), None):
            faulty = round(rest * fault.rows / sum(each.rows for each in own))
            yield fault.model_copy(update={"rows": faulty})
            rest -= faulty
        yield Count(table=key, reason=reason, rows=rest)


def _set_aside(
    market: StoredMarket, key: str, section: Table, table: StoredTable, sample: pl.DataFrame
) -> Rejects:
    rejects = Rejects()
    for state, reason in REASONS[key].items():
        found = sample.filter(in_state(state))
        if found.is_empty():
            continue
        rows = _as_read(market, key, section, table, found, rejects)
        every = pl.repeat(True, len(rows), eager=True)
        if state == State.DELISTED:
            among = len(sample.filter(~in_state(State.LEFT_OUT, State.NO_WEIGHT, State.GONE)))
            set_aside_unlisted(rows, market.spec.events.item, market.items["id"], among)
        elif state == State.REPLACED:
            advice = "The last row with an id is the one that counts."
            rows.reject(every, reason, rows.columns[0], advice=advice)
        else:
            rows.record(every, reason)
    return rejects


def _as_read(
    market: StoredMarket,
    key: str,
    section: Table,
    table: StoredTable,
    rows: pl.DataFrame,
    rejects: Rejects,
) -> RawTable:
    """Some stored rows in the order of their files, with their keys under the user's own names."""
    spec, origins = market.spec, table.sources.origins
    names = {spec.events.user: "user", spec.events.item: "item", spec.events.time: "time"}
    if section is spec.users and spec.users:
        names = {spec.users.id: "user"}
    file = pl.col("origin").replace_strict(
        {at: name for name, at in origins.items()}, default="", return_dtype=pl.String
    )
    raw = rows.select(**names, **{FILE: file, ROW: pl.col("row")}).sort(FILE, ROW)
    return RawTable(key, section, spec.timezone, rejects, (), raw, personal_columns(spec)[key])
