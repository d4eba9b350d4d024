"""From what a client sends to what the model and the journal read."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_micros
from twotower_core.data.feature_kinds import KINDS, TEXT, FeatureKind
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.errors import InputError, suggestion
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.journal import LiveEvent
from twotower_serving.retrieval.requests import Event, RequestContext, TimeAndPlace


def encode_time_and_place(moment: TimeAndPlace, timezone: str) -> Requests:
    return Requests(
        time=np.array([to_micros(moment.when(timezone))]),
        lat=np.array([moment.lat], np.float64),
        lon=np.array([moment.lon], np.float64),
        max_km=np.array([np.inf], np.float32),
        group=np.array([NO_GROUP]),
        columns={},
    )


def encode_request(
    context: RequestContext, spec: Spec, signature: Signature, catalogue: Catalogue
) -> Requests:
    """One request as columns. A feature that only `spec` has is for a later release to read."""
    request, inputs = encode_time_and_place(context, signature.timezone), signature.events
    columns = {"query": _feature("query", TEXT, context.query)} if context.query else {}
    for name, value in (context.context or {}).items():
        if name not in (known := spec.events.features | inputs.features):
            hint = suggestion(name, known) or " The spec lists them in `events.features`."
            raise InputError(f"`context.{name}` is not a feature.{hint}")
        if value is not None and name in inputs.features:
            column = f"{inputs.prefix}.{name}"
            columns[column] = _feature(column, KINDS[inputs.features[name]], value)
    if context.max_km is not None:
        request.max_km[0] = context.max_km
    if context.group is not None:
        request.group[0] = group_code(context.group, catalogue)
    return replace(request, columns=columns) if columns else request


def group_code(name: str, catalogue: Catalogue) -> int:
    groups = catalogue.shelves.code_of
    if name not in groups:
        hint = suggestion(name, groups) if groups else " The spec has no `items.groups`."
        raise InputError(f"No item is in the group `{name}`.{hint}")
    return groups[name]


def live_event(event: Event, timezone: str) -> LiveEvent:
    placed = event.lat or event.lon  # As in the tables, (0, 0) is an unknown place.
    return LiveEvent(
        user=event.user_id,
        item=event.item_id,
        time=to_micros(event.when(timezone)),
        kind=event.kind,
        lat=event.lat if placed else None,
        lon=event.lon if placed else None,
        session=event.session,
        query=event.query,
        value=event.value,
    )


def trial_events(
    context: RequestContext, user: str, time: int, spec: Spec, signature: Signature
) -> list[LiveEvent]:
    """A request's trial events. Their place and time default to the request's."""
    events = []
    for trial in context.trial:
        kind = trial.kind and (
            signature.events.kind_named(trial.kind) or spec.events.kind_named(trial.kind)
        )
        if trial.kind and not kind:
            kinds = ", ".join(signature.events.weights | spec.events.weights)
            raise InputError(f"`{trial.kind}` is not one of the kinds {kinds}.")
        place = context if trial.lat is None else trial
        at = to_micros(trial.when(signature.timezone)) if trial.time else time
        events.append(LiveEvent(user, trial.item_id, at, kind, place.lat, place.lon))
    return events


def _feature(name: str, kind: FeatureKind, value: Any) -> pl.Series:
    try:
        return pl.Series(name, [kind.value(value)], kind.dtype)
    except ValueError as error:
        raise InputError(f"`{name}` {error}.") from None
