"""Scoring settings on one split, beside the champion's, and logging them to MLflow."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import polars as pl

from twotower.pipeline.shard_execution import event_store
from twotower.pipeline.tables_by_signature import read_past
from twotower.trials.results import Trial, Trials
from twotower.trials.settings import as_released, as_trial
from twotower.trials.training import train_each
from twotower_core.data.clock import to_datetime
from twotower_core.data.market import Market
from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.progress import Progress
from twotower_core.runtime.threads import one_thread
from twotower_core.spec import Spec
from twotower_features.store.market import StoredMarket
from twotower_features.store.store import EventStore
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_training.evaluation.across_signatures import why_incomparable
from twotower_training.evaluation.bootstrap import mean_outcomes
from twotower_training.evaluation.scoring import outcomes_of
from twotower_training.evaluation.splitting import default_split, held_out_users
from twotower_training.loop import TrainedModel

THE_SPEC = "the spec"

_log = logging.getLogger(__name__)


@one_thread()
def compare_settings(
    registry: Registry,
    frames: Mapping[str, Any],
    specs: Mapping[str, Spec],
    *,
    local: bool,
    progress: Progress,
) -> Trials:
    """Train and score the champion's settings, the spec's and some others, each only once."""
    spec, settings = as_trial(registry.spec, {}), registry.settings
    version = registry.resolve(CHAMPION)
    with event_store(spec, settings, local=local).using() as store:
        market = read_past(spec.signature, spec, settings, store, frames)
        markets = {THE_SPEC: market}
        if version and (own := _champions(registry, version, market, store, frames)):
            name = f"version {version}'s settings"
            markets = {name: own} | ({} if _key(own) == _key(market) else markets)
        markets |= {name: replace(market, spec=each) for name, each in specs.items()}

        split, distinct = default_split(market), {_key(each): each for each in markets.values()}
        held_out = held_out_users(market, split)
        with closing(train_each([*distinct.values()], split, store, local, progress)) as models:
            scored = {
                key: _score(model, held_out, split, each)
                for (key, each), model in zip(distinct.items(), models, strict=True)
            }

    _, baseline = scored[_key(next(iter(markets.values())))]
    if isinstance(baseline, str):
        raise TwotowerError(f"The baseline, {next(iter(markets))}, failed. {baseline}")
    trials = [
        _trial(name, each.spec, *scored[_key(each)], baseline) for name, each in markets.items()
    ]
    return Trials(
        since=to_datetime(split),
        sessions=baseline.height,
        experiment=registry.trials_experiment,
        trials=list(_logged(registry, trials, split)),
    )


def _champions(
    registry: Registry,
    version: str,
    market: StoredMarket,
    store: EventStore,
    frames: Mapping[str, Any],
) -> StoredMarket | None:
    """The tables under a version's settings, or None with a warning if they cannot be compared."""
    try:
        if (signature := registry.signature(version)) is None:
            raise InputError("Its release does not open.")
        spec, own = as_released(registry.spec, signature, registry.params(version)), market
        if signature.tables_key != market.spec.signature.tables_key:
            own = read_past(signature, registry.spec, registry.settings, store, frames)
            if reason := why_incomparable(market.sample, own.of_users(market.sample.log.user_ids)):
                raise InputError(f"It cannot be compared with the spec: {reason}.")
    except InputError as error:
        _log.warning("Going on without version %s. %s", version, error)
        return None
    return replace(own, spec=spec)


def _key(market: StoredMarket) -> str:
    """All that decides which model a market gives."""
    return market.spec.signature.model_dump_json() + market.spec.training.model_dump_json()


def _score(
    model: TrainedModel | str, held_out: Market, split: int, market: StoredMarket
) -> tuple[float, pl.DataFrame | str]:
    """The CPU seconds of a model's training, and its outcomes or else its error."""
    if isinstance(model, str):
        return 0, model
    own = None
    if market.spec.signature.tables_key != held_out.spec.signature.tables_key:
        own = market.of_users(held_out.log.user_ids)
    return model.record.cpu_seconds, outcomes_of(held_out, split, model.scored, own)


def _trial(
    name: str, spec: Spec, seconds: float, outcomes: pl.DataFrame | str, baseline: pl.DataFrame
) -> Trial:
    return Trial(
        name=name,
        settings=spec.model.model_dump() | spec.training.model_dump(),
        cpu_seconds=seconds,
        error=outcomes if isinstance(outcomes, str) else None,
        metrics={} if isinstance(outcomes, str) else mean_outcomes(outcomes),
        lead={} if isinstance(outcomes, str) else mean_outcomes(outcomes, less=baseline),
    )


def _logged(registry: Registry, trials: list[Trial], split: int) -> Iterator[Trial]:
    """The trials with their MLflow runs, which share a tag and have the same columns."""
    comparison = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    for trial in trials:
        tags = {"comparison": comparison, "baseline": trials[0].name}
        tags |= {"mlflow.note.content": trial.error} if trial.error else {}
        run = registry.add_trial(trial.name, tags, trial.cpu_seconds, failed=bool(trial.error))
        metrics = {name: each.mean for name, each in trial.metrics.items()}
        for name, lead in trial.lead.items():
            metrics |= {f"lead/{name}/{part}": value for part, value in lead}
        metrics["training_cpu_seconds"] = trial.cpu_seconds
        params = trial.settings | {"split": to_datetime(split)}
        registry.log(run, params, [(name, value, 0) for name, value in metrics.items()])
        yield trial.model_copy(update={"mlflow_run": run})
