"""An export, the user's tables at one time: read it, validate it, and remember that it passed."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.ingest.reader import IngestResult, read_dataset
from twotower_features.journal.journal import Journal
from twotower_features.validation.checks import Validation
from twotower_features.validation.profile_store import ProfileStore
from twotower_features.validation.suites import SuiteStore
from twotower_features.validation.validator import validate


def read_export(
    spec: Spec,
    settings: Settings,
    frames: Mapping[str, Any],
    cutoff: datetime | None = None,
    *,
    set_aside: bool = True,
) -> IngestResult:
    """The tables, less erased users and retracted events.

    Turn `set_aside` off for an extra reading, under an earlier release's signature. That writes no
    rows set aside, and is not held to the user's expectations, which name the spec's own columns.
    """
    journal = Journal(spec, settings)
    file = set_aside_file(spec, settings) if set_aside else None
    export = read_dataset(
        spec, frames=frames, set_aside_to=file, cutoff=cutoff, erased=journal.erased
    )
    dataset, unused = journal.withhold(export.dataset), export.unused.without(journal.erased)
    return replace(
        export,
        dataset=dataset,
        unused=unused,
        erasures=journal.erasures(),
        withheld=export.summary.events - dataset.events.height + len(export.unused) - len(unused),
        is_extra=not set_aside,
    )


def validate_export(
    spec: Spec,
    settings: Settings,
    export: IngestResult,
    *,
    cutoff: datetime | None = None,
    accept_changes: bool = False,
) -> Validation:
    """The checks that an export passed. Raises `InputError` if it failed any. Writes nothing."""
    state = settings.state(spec)
    validation = validate(
        spec,
        export,
        [] if accept_changes else ProfileStore(state).baselines(spec.signature.tables_key),
        [] if export.is_extra else SuiteStore(state).added(),
        cutoff=cutoff,
        accept_changes=accept_changes,
    )
    validation.raise_if_failed()
    return validation


def accept_export(spec: Spec, settings: Settings, validation: Validation) -> None:
    """Make a validated export the one that the next is compared with, and store its suites."""
    state = settings.state(spec)
    if validation.suites:
        SuiteStore(state).rewrite(validation.suites)
    if validation.profile:
        ProfileStore(state).accept(validation.profile)


def set_aside_file(spec: Spec, settings: Settings) -> Path:
    """The rows that the last reading of the tables left out."""
    return settings.state(spec) / "set-aside.csv"
