"""Adding the company's Feast features to the tables that were read."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from twotower_core.data.clock import CLOCK_SKEW, to_micros
from twotower_core.data.feature_log import FeatureLog, values_as_of
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import EntityInputs, Signature
from twotower_features.feast_inputs.outages import FeastDownError
from twotower_features.feast_inputs.repos import repo_of
from twotower_features.store.market import FeastFeatures
from twotower_features.store.staged import Export

if TYPE_CHECKING:
    from twotower_features.feast_inputs.client import FeastClient, OnlineValues

_USERS_SAMPLED = 1000


def with_feast_inputs(
    export: Export,
    signature: Signature,
    spec: Spec,
    settings: Settings,
    *,
    past: bool,
    present: bool,
) -> Export:
    """An export with a signature's Feast features, for the users and items that it has.

    Their `past` comes from the offline store, to train and evaluate. The items' `present` values
    come from the online store, to make an index.
    """
    market, found, warnings = export.market, FeastFeatures(), list(export.summary.warnings)
    events, items = export.sample.events, market.items["id"]
    if not signature.feast_columns or not (past or present):
        return export
    from twotower_features.feast_inputs.client import FeastClient

    if signature.users.feast and past:
        client = FeastClient(repo_of(spec, settings, signature.users), signature.users)
        users = pl.concat(market.events(each, ["user"])["user"].unique() for each in market.shards)
        logs = _logs(client, users, events.select("time", id="user"), export)
        found = replace(found, user_logs=logs)
        if present:
            recent = pl.concat(log["id"].tail(_USERS_SAMPLED) for log in logs).unique()
            values = _present(client, recent)
            warnings += _unmaterialized(client, values, "users") or _blank(values, "users")
    if signature.items.feast:
        client = FeastClient(repo_of(spec, settings, signature.items), signature.items)
        if past:
            logs = _logs(client, items, events.select("time", id="item"), export)
            found = replace(found, item_logs=logs)
        if present:
            values = _present(client, items)
            if problems := _unmaterialized(client, values, "items"):
                raise FeastDownError(problems[0])
            warnings += _blank(values, "items")
            found = replace(found, item_values=pl.DataFrame(values.columns))
    summary = export.summary.model_copy(update={"warnings": warnings})
    return replace(export, market=replace(market, feast=found), summary=summary)


def past_logs(
    spec: Spec, settings: Settings, inputs: EntityInputs, ids: pl.Series, first: int, last: int
) -> tuple[FeatureLog, ...]:
    """The logs of some ids' Feast features, if there are any, complete from `first` to `last`."""
    if not inputs.feast:
        return ()
    from twotower_features.feast_inputs.client import FeastClient

    client = FeastClient(repo_of(spec, settings, inputs), inputs)
    return tuple(client.offline(view, ids, first, last) for view in client.views)


def _logs(
    client: FeastClient, ids: pl.Series, events: pl.DataFrame, export: Export
) -> tuple[FeatureLog, ...]:
    """Each view's log, or an `InputError` if a feature has a value for none of some events."""
    time = events["time"].dt.epoch("us").to_numpy()
    logs = []
    for view in client.views:
        log = client.offline(
            view, ids, to_micros(export.summary.first_event), to_micros(export.summary.last_event)
        )
        it = f"`{client.where}`: the view `{view.definition.name}`"
        if log.is_empty():
            raise InputError(
                f"{it} has no row for any id in the tables, from the time of the events. Its "
                f"`{view.key}` must hold the same ids, spelled alike, and its source must keep "
                "past values."
            )
        known = values_as_of([log], events["id"], time)
        for feature in view.features:
            if not known[feature.column].count():
                raise InputError(
                    f"{it} had no value of `{feature.name}` at the time of any event. A value "
                    "counts from after its timestamp and its `created_timestamp_column`, until the "
                    "view's `ttl` ends. If a backfill holds only what was known at each timestamp, "
                    "give it those times as its created times."
                )
        logs.append(log)
    return tuple(logs)


def _present(client: FeastClient, ids: pl.Series) -> OnlineValues:
    now = np.full(len(ids), to_micros(datetime.now(UTC)))
    return client.online(ids, now, now + CLOCK_SKEW)


def _unmaterialized(client: FeastClient, values: OnlineValues, entities: str) -> list[str]:
    return [
        f"`{client.where}`: the online store has no row of the view `{view}` for the {entities} "
        "in the tables. Run `feast materialize`, and check that its key holds their ids."
        for view in values.empty_views
    ]


def _blank(values: OnlineValues, entities: str) -> list[str]:
    return [
        f"The online values of `{name.partition('.')[2]}` are empty or past their `ttl`, so "
        f"{entities} are served without them."
        for name, column in values.columns.items()
        if not column.count()
    ]
