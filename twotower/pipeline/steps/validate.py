"""From the user's tables to Feast."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from twotower.pipeline.runs import Run, set_aside_file
from twotower_core.data.market import Market
from twotower_core.runtime.files import write_text
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.ingest.reader import DataSummary, IngestResult, read_dataset
from twotower_features.journal.journal import Journal
from twotower_features.materialization import materialize as materialization
from twotower_features.validation import checks
from twotower_training.evaluation.splitting import default_split


def read(
    spec: Spec, settings: Settings, frames: Mapping[str, Any], cutoff: datetime | None = None
) -> IngestResult:
    """The tables, less erased users and retracted events."""
    journal, set_aside = Journal(spec, settings), set_aside_file(spec, settings)
    reading = read_dataset(
        spec, frames=frames, set_aside_to=set_aside, cutoff=cutoff, erased=journal.erased
    )
    return replace(reading, dataset=journal.withhold(reading.dataset))


def last_profile(spec: Spec, settings: Settings) -> checks.ExportProfile | None:
    """What the last accepted export looked like."""
    file = _profile_file(spec, settings)
    return checks.ExportProfile.model_validate_json(file.read_bytes()) if file.exists() else None


def describe(data: DataSummary, spec: Spec, settings: Settings) -> str:
    """A line of counts, and then one for each thing that deserves a look."""
    lines = [
        f"{data.events:,} events from {data.first_event:%Y-%m-%d} to {data.last_event:%Y-%m-%d}, "
        f"{data.users:,} users, {data.items:,} items"
    ]
    if data.out_of_reach:
        lines.append(f"{data.out_of_reach:.1%} of events chose an item that was out of reach.")
    lines += [f"{rows:,} set aside ({reason})." for reason, rows in data.set_aside.items()]
    if data.set_aside:
        lines.append(f"Those rows are in {set_aside_file(spec, settings)}")
    return "\n".join([*lines, *data.warnings])


def validate(run: Run) -> str:
    record = run.record
    reading = read(run.spec, run.settings, run.frames, record.cutoff)
    previous = None if record.accept_changes else last_profile(run.spec, run.settings)
    record.data = reading.summary
    record.validation = checks.validate(run.spec, reading.dataset, previous, cutoff=record.cutoff)
    record.validation.raise_if_failed()

    run.market = Market(run.spec, reading.dataset)
    if record.pipeline == "retrain":
        default_split(run.market)  # Too little data stops the run before any feature changes.
    reading.dataset.save(run.work / "dataset")
    if not record.cutoff:
        profile = record.validation.profile.model_dump_json()
        write_text(_profile_file(run.spec, run.settings), profile)

    return describe(record.data, run.spec, run.settings)


def materialize(run: Run) -> str:
    written = materialization.materialize(run.market, run.settings, run.as_of, run.progress)
    where = "Feast" if written.online else "Feast's offline store; newer features stay online"
    return f"{written.users:,} users and {written.items:,} items written to {where}"


def _profile_file(spec: Spec, settings: Settings) -> Path:
    return settings.state(spec) / "profile.json"
