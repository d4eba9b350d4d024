"""The champion as a challenger's rival: whether the two can be compared, and from when."""

import logging
from dataclasses import dataclass
from datetime import timedelta

from twotower.pipeline.runs import Run
from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.market import ShardedMarket
from twotower_core.errors import TwotowerError
from twotower_core.release import Release
from twotower_training.evaluation.across_signatures import why_incomparable
from twotower_training.evaluation.splitting import default_split, held_out, held_out_users

_GRACE = timedelta(hours=1)  # Deleting a user or cancelling an order may take the newest event.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contest:
    split: int  # The challenger learns from before it, and is scored from it on.
    compared: bool = False  # Whether the champion, or its twin, is scored there too.
    doubt: str | None = None  # Why no result can prove the challenger, if none can.


def working_champion(run: Run, version: str | None) -> Release | None:
    """The champion's release, or None if it cannot be opened: that must not block its successor."""
    if version is None:
        return None
    try:
        return run.release(version)
    except TwotowerError as error:
        run.registry.aliases()  # MLflow being down is another matter.
        logger.warning("Going on without the champion. %s", error)
        return None


def rival(run: Run, version: str, split: int) -> Release:
    """The champion if it has learned nothing from `split` on, and otherwise its twin."""
    champion = run.release(version)
    if to_micros(champion.trained_through) <= split:
        return champion
    return run.release(version, twin=True)


def plan_contest(run: Run, version: str, champion: Release) -> Contest:
    """The split nearest the default on which a working champion can be scored fairly."""
    market, own = run.market, run.market_under(champion.signature)
    usual, cannot = default_split(market), f"It cannot be compared with version {version}"
    if own is None:
        return Contest(usual, doubt=f"{cannot}, for which the tables can no longer be read.")
    if reason := why_incomparable(market.sample, own.of_users(market.sample.log.user_ids)):
        return Contest(usual, doubt=f"{cannot}: {reason}.")

    doubt, least = _older_data(run, version, champion, own), run.spec.gate.min_sessions
    times = market.sample.counted_sessions.requests.time
    fallback = Contest(usual, doubt=doubt or f"{cannot}: no session is new to it or to its twin.")
    for twin in (False, True):
        try:
            learned = to_micros(run.release(version, twin=twin).trained_through)
        except TwotowerError as error:
            return Contest(usual, doubt=f"{cannot}, whose twin does not open. {error}")
        # An earlier split than the usual gives more sessions, up to half of them all.
        for split in (max(usual, learned), max(min(usual, int(times[len(times) // 2])), learned)):
            if (sessions := len(held_out(held_out_users(market, split), split))) >= least:
                return Contest(split, True, doubt)
            if twin and sessions and not fallback.compared:
                few = (
                    f"It was compared with version {version} on only {sessions:,} sessions, and "
                    f"`gate.min_sessions` is {least:,}."
                )
                fallback = Contest(split, True, doubt or few)
    return fallback


def _older_data(run: Run, version: str, champion: Release, own: ShardedMarket) -> str | None:
    """A sentence if the tables end before the champion's did. Erased users' events count."""
    assert run.record.data
    last = max(run.record.data.last_event, to_datetime(own.end))
    if last + _GRACE >= champion.trained_through:
        return None
    return (
        f"Its data ends on {last:%Y-%m-%d %H:%M} UTC, and version {version} has learned from "
        f"events up to {champion.trained_through:%Y-%m-%d %H:%M} UTC."
    )
