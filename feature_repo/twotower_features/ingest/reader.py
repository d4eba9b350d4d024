"""Reading all of a spec's tables into a `Dataset`, with a summary of what was found."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from pydantic import BaseModel

from twotower_core.data.dataset import EVENTS, Dataset, conform
from twotower_core.errors import InputError
from twotower_core.spec import Spec
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.personal import personal_columns
from twotower_features.ingest.plausibility import out_of_reach
from twotower_features.ingest.rejects import IdTest
from twotower_features.ingest.sections import sections
from twotower_features.ingest.tables.columns import dataset_columns
from twotower_features.ingest.tables.events import UnusedEvents, read_events
from twotower_features.ingest.tables.items_and_users import read_items, read_users

if TYPE_CHECKING:
    import pandas as pd


class DataSummary(BaseModel):
    events: int
    users: int  # With at least one event.
    items: int
    first_event: datetime
    last_event: datetime
    set_aside: dict[str, int]  # Rows, by table and reason.
    out_of_reach: float  # The share of events.
    warnings: list[str]

    def describe(self, set_aside_file: Path) -> str:
        """A line of counts, and then one for each thing that deserves a look."""
        lines = [
            f"{self.events:,} events from {self.first_event:%Y-%m-%d} to {self.last_event:%Y-%m-%d}"
            f", {self.users:,} users, {self.items:,} items"
        ]
        if self.out_of_reach:
            lines.append(f"{self.out_of_reach:.1%} of events chose an item that was out of reach.")
        lines += [f"{rows:,} set aside ({reason})." for reason, rows in self.set_aside.items()]
        if self.set_aside:
            lines.append(f"Those rows are in {set_aside_file}")
        return "\n".join([*lines, *self.warnings])


@dataclass(frozen=True)
class IngestResult:
    dataset: Dataset
    summary: DataSummary
    unused: UnusedEvents
    joined: Mapping[str, Mapping[str, str]]  # By table and column of the dataset: the joined path.
    erasures: int = 0  # How many users have ever been erased.
    withheld: int = 0  # How many events were left out as erased or retracted.
    is_extra: bool = False  # Read for an earlier release, beside the spec's own reading.


def read_dataset(
    spec: Spec,
    *,
    frames: Mapping[str, "pl.DataFrame | pd.DataFrame"] | None = None,
    set_aside_to: Path | None = None,
    cutoff: datetime | None = None,
    erased: IdTest | None = None,
) -> IngestResult:
    """Read a spec's tables, with only the events before `cutoff`.

    `frames` stand in for files, by the `path` that the spec gives. The rows set aside are written
    to the CSV file `set_aside_to`, also when there are so many that reading stops, but for those
    of users who are `erased`.
    """
    loader = Loader(spec.folder, spec.timezone, frames or {}, personal_columns(spec))
    rejects = loader.rejects

    def write_set_aside(path: Path) -> None:
        (rejects.without(loader.personal, erased) if erased else rejects).write(path)

    try:
        dataset, unused = _read(loader, spec, cutoff)
    except InputError as error:
        if not (set_aside_to and any(entry.fault for entry in rejects.entries)):
            raise
        write_set_aside(set_aside_to)
        raise InputError(f"{error} The rows set aside are in {set_aside_to}.") from None
    if set_aside_to:
        write_set_aside(set_aside_to)

    share = out_of_reach(spec, dataset, rejects.warnings)
    user, time = pl.col("user"), pl.col("time")
    users, first, last = dataset.events.select(
        users=user.ne_missing(user.shift()).sum(), first=time.min(), last=time.max()
    ).row(0)
    summary = DataSummary(
        events=dataset.events.height,
        users=users,
        items=dataset.items.height,
        first_event=first,
        last_event=last,
        set_aside=rejects.counts(),
        out_of_reach=share,
        warnings=list(dict.fromkeys(rejects.warnings)),
    )
    joined = {
        table: {
            column: loader.joined[table, source]
            for column, source in dataset_columns(section).items()
            if (table, source) in loader.joined
        }
        for table, section in sections(spec).items()
    }
    return IngestResult(dataset, summary, unused, joined)


def _read(loader: Loader, spec: Spec, cutoff: datetime | None) -> tuple[Dataset, UnusedEvents]:
    listing = read_items(loader, spec.items) if spec.items and spec.items.path else None
    users = read_users(loader, spec.users) if spec.users and spec.users.path else None
    events, items, unused = read_events(loader, spec.events, listing, cutoff)
    if users is not None and not users["id"].is_in(events["user"].implode()).any():
        loader.rejects.warnings.append(
            "No user with events has a profile. Ids must be written alike in `events.user` and "
            "`users.id`, with their leading zeros."
        )
    if not spec.events.kind:
        events = events.with_columns(kind=pl.lit(spec.events.default_kind))
    # The events are in order already, and sorting them again would take longer than reading.
    dataset = Dataset.of(spec, events.clear(), items, users)
    return replace(dataset, events=conform(events, EVENTS, spec.events.feature_columns)), unused
