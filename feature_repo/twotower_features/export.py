"""An export, the user's tables at one time: read it, validate it, and remember that it passed."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from twotower_core.runtime.files import write_text
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.ingest.reader import IngestResult, read_dataset
from twotower_features.journal.journal import Journal
from twotower_features.validation.checks import ExportProfile, Validation, validate


def read_export(
    spec: Spec, settings: Settings, frames: Mapping[str, Any], cutoff: datetime | None = None
) -> IngestResult:
    """The tables, less erased users and retracted events."""
    journal, set_aside = Journal(spec, settings), set_aside_file(spec, settings)
    export = read_dataset(
        spec, frames=frames, set_aside_to=set_aside, cutoff=cutoff, erased=journal.erased
    )
    return replace(export, dataset=journal.withhold(export.dataset))


def validate_export(
    spec: Spec,
    settings: Settings,
    export: IngestResult,
    *,
    cutoff: datetime | None = None,
    accept_changes: bool = False,
) -> Validation:
    """The checks that an export passed. Raises `InputError` if it failed any."""
    file, previous = _profile_file(spec, settings), None
    if file.exists() and not accept_changes:
        previous = ExportProfile.model_validate_json(file.read_bytes())
    validation = validate(spec, export.dataset, previous, cutoff=cutoff)
    validation.raise_if_failed()
    return validation


def accept_export(spec: Spec, settings: Settings, validation: Validation) -> None:
    """Make a validated export the one that the next is compared with."""
    write_text(_profile_file(spec, settings), validation.profile.model_dump_json())


def set_aside_file(spec: Spec, settings: Settings) -> Path:
    """The rows that the last reading of the tables left out."""
    return settings.state(spec) / "set-aside.csv"


def _profile_file(spec: Spec, settings: Settings) -> Path:
    return settings.state(spec) / "profile.json"
