"""Validating an export: on its own, against the accepted ones, and by the user's expectations.

Reading has dealt with single rows. What is left is an export that is broken as a whole.
"""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from functools import partial

import polars as pl

from twotower_core.data.clock import to_datetime
from twotower_core.runtime.storage import Storage
from twotower_core.spec import Spec
from twotower_features.store.shard import Shard
from twotower_features.store.staged import Export
from twotower_features.store.states import SOUND, State, in_state
from twotower_features.store.tally import Tally
from twotower_features.validation.checks import Validation
from twotower_features.validation.expectations import ExpectationRunner
from twotower_features.validation.lost_events import EventSummary, HistoryChange
from twotower_features.validation.measures import Measure
from twotower_features.validation.new_events import NewEvents, delisted_share
from twotower_features.validation.profile import ExportProfile, weighted_kinds
from twotower_features.validation.samples import sample_tables
from twotower_features.validation.suites import AddedExpectation
from twotower_features.validation.table_changes import TableChanges

_MORE_OUT_OF_REACH = 0.2
_MOST_DELISTED = 0.5
_MORE_DELISTED = 0.15


def validate(
    spec: Spec,
    export: Export,
    baselines: Sequence[ExportProfile] = (),
    added: Sequence[AddedExpectation] = (),
    *,
    cutoff: datetime | None = None,
    accept_changes: bool = False,
) -> Validation:
    """The checks of an export. It is compared with the first baseline, and ends after them all.

    `cutoff` is the one that it was read with: what lies after that is not missed.
    """
    samples = sample_tables(export.sample)
    measures, profile = measure(spec, export, samples, baselines, cutoff)
    if accept_changes and profile:
        profile.waived, profile.changed_at = True, profile.history.last_event
        profile.delisted = delisted_share(export, None)
    runner = ExpectationRunner()
    checks = [
        *runner.soundness(spec, samples),
        *runner.measures([] if accept_changes else measures),
        *(runner.added(each, export.market) for each in added),
    ]
    suites = runner.suites if profile and not export.is_extra else {}
    return Validation(checks=checks, profile=profile, suites=suites)


def measure(
    spec: Spec,
    export: Export,
    samples: dict[str, pl.DataFrame],
    baselines: Sequence[ExportProfile],
    cutoff: datetime | None = None,
) -> tuple[list[Measure], ExportProfile | None]:
    """An export's measures, and the profile for the next export, which a backfill has not."""
    since = min((day for each in baselines for day in each.history.recent), default=date.max)
    now = ExportProfile.of(spec, export, samples, _history(export, since))
    if not baselines:
        return [*_reach(now, None), *_listed(spec, export, None)], now

    before = baselines[0]
    history, *others = (
        _change(spec, export, now, each, since if each is before else None, cutoff)
        for each in baselines
    )
    tables = TableChanges(spec, export, before, now, history)
    measures = [
        history.end(),
        *history.overlap(),
        *tables.of_table("items"),
        *tables.of_table("users"),
    ]
    measures += [each.end("the export ends no earlier than its last reading") for each in others]
    if cutoff and cutoff <= min(before.history.last_event, datetime.now(UTC)):
        return measures, None

    measures += [history.size(), *tables.of_table("events"), *tables.kinds()]
    measures += [*_reach(now, before), *_listed(spec, export, before)]
    measures += NewEvents(spec, export, history.before.last_event, before.changed_at).measures()
    profile = tables.carried()
    is_read_alike = history.now is now.history and not history.rezoned
    profile.history = (history.carried() if is_read_alike else now.history).trimmed()
    return measures, profile


def _history(export: Export, since: date, *, of_any_kind: bool = False) -> EventSummary:
    """The history of the sound events, whether or not their item is in the catalogue."""
    market, tally = export.market, export.market.tally
    events = market.tables.events
    if of_any_kind and tally.rows(State.NO_WEIGHT):
        count = partial(_tally_of_any_kind, market.storage)
        tally = sum(market.executor(count, ((shard,) for shard in events.shards)), Tally())
    last_seen = (time for shard in events.shards for time in shard.last_seen)
    end, erasures = export.summary.last_event, market.tables.erasures
    return EventSummary.of(tally, last_seen, end, erasures, export.withheld, since)


def _tally_of_any_kind(storage: Storage, shard: Shard) -> Tally:
    rows = shard.read(storage, where=~in_state(State.GONE))
    return Tally.of_events(rows, sound=(*SOUND, State.NO_WEIGHT))


def _change(
    spec: Spec,
    export: Export,
    now: ExportProfile,
    before: ExportProfile,
    since: date | None,
    cutoff: datetime | None,
) -> HistoryChange:
    """If the spec's kinds were edited, a row of any kind counts as still there.

    Without `since`, only the end of the history is compared.
    What lies after the cutoff is not missed, nor what a wrong clock let in from the future.
    """
    history, clock = now.history, datetime.now(UTC)
    if before.weighted_kinds != weighted_kinds(spec):
        history = _history(export, since, of_any_kind=True) if since else history
        if times := export.market.tables.events.sources.times:
            history = history.model_copy(update={"last_event": to_datetime(times.last_of_any_kind)})
    rezoned = before.timezone not in (None, spec.timezone)
    return HistoryChange(before.history.before(min(cutoff or clock, clock)), history, rezoned)


def _reach(now: ExportProfile, before: ExportProfile | None) -> list[Measure]:
    earlier = before.reach if before else None
    return now.reach.against(earlier, "events", _MORE_OUT_OF_REACH) if now.reach else []


def _listed(spec: Spec, export: Export, before: ExportProfile | None) -> list[Measure]:
    """Delisted items may hold much of the past, but not of the present."""
    if not spec.items:
        return []
    share = delisted_share(export, before.history.last_event if before else None)
    accepted = before.delisted + _MORE_DELISTED if before else 0
    most = max(_MOST_DELISTED, spec.events.max_set_aside, accepted)
    detail = f"{share:.0%} of the newest events are for other items, and at most {most:.0%} may be"
    return [Measure("items", "the catalogue has the items in use", share, detail, most=most)]
