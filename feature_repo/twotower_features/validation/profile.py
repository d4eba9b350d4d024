"""What is remembered of an accepted export. It holds no user's id and no user's own values."""

from datetime import datetime
from typing import Any, Self

import polars as pl
from pydantic import BaseModel, model_validator

from twotower_core.spec import Spec
from twotower_features.ingest.sections import sections
from twotower_features.store.staged import Export
from twotower_features.validation.columns import SEVERAL, ColumnSummary, optional_columns
from twotower_features.validation.lost_events import EventSummary, last_seen_of
from twotower_features.validation.out_of_reach import Reach

_RARE = 0.02  # A kind as rare as this may come and go.


class ExportProfile(BaseModel):
    """What the next export is compared with. In a profile of 0.1.0, much of it is unknown."""

    tables_key: str | None = None
    timezone: str | None = None
    weighted_kinds: list[str] | None = None  # Empty if the events have no column of kinds.
    history: EventSummary
    kinds: list[str]  # The common ones.
    rows: dict[str, float]  # By table.
    columns: dict[str, dict[str, ColumnSummary]]  # By table and column.
    reach: Reach | None = None
    waived: bool = False  # Whether it was accepted with `--accept-changes`.
    changed_at: datetime | None = None  # The end of the last export that was.
    delisted: float = 0  # The share of that export's newest events whose item was not listed.

    @classmethod
    def of(
        cls, spec: Spec, export: Export, samples: dict[str, pl.DataFrame], history: EventSummary
    ) -> Self:
        events = samples["events"]
        kinds = events.group_by("kind").agg(pl.len(), pl.col("user").n_unique())
        common = kinds.filter(pl.col("len") >= _RARE * events.height, pl.col("user") >= SEVERAL)
        return cls(
            tables_key=spec.signature.tables_key,
            timezone=spec.timezone,
            weighted_kinds=weighted_kinds(spec),
            history=history,
            kinds=sorted(common["kind"]),
            rows=dict(export.rows),
            columns={
                table: {
                    name: ColumnSummary.of(samples[table], name, kind)
                    for name, kind in optional_columns(section).items()
                }
                for table, section in sections(spec).items()
            },
            reach=Reach.of(spec, export.sample, events),
        )

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """A profile of 0.1.0 in today's form."""
        if not (isinstance(stored, dict) and {"filled", "rows"} <= stored.keys()):
            return stored
        history = EventSummary.model_validate(stored)
        history.last_seen = last_seen_of(history.daily_events, history.last_event)
        columns = {
            table: {
                name: ColumnSummary(rows=stored["rows"][table], filled=share)
                for name, share in shares.items()
            }
            for table, shares in stored["filled"].items()
        }
        return stored | {"history": history, "columns": columns}


def weighted_kinds(spec: Spec) -> list[str]:
    """The kinds whose rows are read. It is empty if the events have no column of kinds."""
    return sorted(spec.events.kind.weights) if spec.events.kind else []
