"""An export, the user's tables at one time: read it, validate it, and remember that it passed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from twotower_core.errors import InputError
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.ingest.personal import personal_columns
from twotower_features.ingest.rejects import SET_ASIDE
from twotower_features.journal.journal import Journal
from twotower_features.store.manifest import StoredTables
from twotower_features.store.market import StoredMarket
from twotower_features.store.staged import REASONS, Export
from twotower_features.store.store import EventStore
from twotower_features.store.update import Update
from twotower_features.validation.checks import Validation
from twotower_features.validation.profile_store import ProfileStore
from twotower_features.validation.suites import SuiteStore
from twotower_features.validation.validator import validate


def read_export(
    spec: Spec,
    settings: Settings,
    store: EventStore,
    frames: Mapping[str, Any],
    cutoff: datetime | None = None,
    *,
    quick: bool = False,
    afresh: bool = False,
    set_aside: bool = True,
) -> Export:
    """The tables less erased users and retracted events, staged in a store that is in use.

    Only what has changed since the last commit is read, unless it is `afresh` or has a `cutoff`.
    A `quick` reading asks a database only for its new rows.

    Turn `set_aside` off for an extra reading, under an earlier release's signature. That writes no
    rows set aside, and is not held to the user's expectations, which name the spec's own columns.
    """
    known = None if afresh or cutoff else store.committed.get(spec.signature.tables_key)
    known, journal = known or StoredTables(), Journal(spec, settings)
    commit = store.new_commit(known)
    update = Update(
        spec, known, store.storage, commit, journal, frames, cutoff, quick, store.executor
    )
    export = stage(update, settings.state(spec) if set_aside else None)
    return replace(export, is_extra=not set_aside)


@contextmanager
def trial_export(
    spec: Spec,
    frames: Mapping[str, Any] | None = None,
    cutoff: datetime | None = None,
    set_aside_to: Storage | None = None,
) -> Iterator[Export]:
    """The tables in a temporary folder, for a spec that may have no home."""
    with TemporaryDirectory(prefix="twotower-") as folder:
        update = Update(spec, StoredTables(), Storage(folder), 1, None, frames or {}, cutoff)
        yield stage(update, set_aside_to)


def stage(update: Update, set_aside_to: Storage | None) -> Export:
    """The export of an update. Its rows set aside are written even when they stop the reading."""

    def write_set_aside(folder: Storage) -> None:
        listed = update.listed.without(personal_columns(update.spec), update.is_erased)
        listed.write(folder, _still_set_aside(update))

    try:
        market = StoredMarket(update.spec, update.storage, update.staged(), update.executor)
        export = Export.of(market, update.listed)
    except InputError as error:
        if not (set_aside_to and any(entry.fault for entry in update.listed.entries)):
            raise
        write_set_aside(set_aside_to)
        file = set_aside_to.locate(SET_ASIDE)
        raise InputError(f"{error} The rows set aside are in {file}.") from None
    if set_aside_to:
        write_set_aside(set_aside_to)
    return export


def _still_set_aside(update: Update) -> pl.Expr | None:
    """Which rows of the last file of those set aside come from files that were not read again."""
    if update.journal and update.journal.erasures() != update.known.erasures:
        return None
    table, kept = pl.col("table"), [pl.lit(False)]
    for key, origins in update.unread.items():
        if origins is None:
            own = table.str.split(".").list.first() == key
        else:
            own = (table == key) & pl.col("file").is_in(origins)
        listed_anew = (table == key) & pl.col("reason").is_in([*REASONS.get(key, {}).values()])
        kept.append(own & ~listed_anew)
    return pl.any_horizontal(kept)


def validate_export(
    spec: Spec,
    settings: Settings,
    export: Export,
    *,
    cutoff: datetime | None = None,
    accept_changes: bool = False,
) -> Validation:
    """The checks that an export passed. Raises `InputError` if it failed any. Writes nothing."""
    profiles = ProfileStore(spec, settings)
    validation = validate(
        spec,
        export,
        [] if accept_changes else profiles.baselines(spec.signature.tables_key),
        [] if export.is_extra else SuiteStore(settings.state(spec)).added(),
        cutoff=cutoff,
        accept_changes=accept_changes,
    )
    validation.raise_if_failed()
    return validation


def accept_export(spec: Spec, settings: Settings, validation: Validation) -> None:
    """Make a validated export the one that the next is compared with, and store its suites."""
    if validation.suites:
        SuiteStore(settings.state(spec)).rewrite(validation.suites)
    if validation.profile:
        ProfileStore(spec, settings).accept(validation.profile)


def set_aside_file(spec: Spec, settings: Settings) -> str:
    """Where the rows are that the last reading of the tables left out."""
    return settings.state(spec).locate(SET_ASIDE)
