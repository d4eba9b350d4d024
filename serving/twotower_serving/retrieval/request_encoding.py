"""From what a client sends to what the model and the journal read."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import FEATURE_TYPES
from twotower_core.data.history import History
from twotower_core.data.requests import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.errors import InputError, suggestion
from twotower_core.spec import Spec
from twotower_core.spec.tables import FeatureKind
from twotower_features.journal.journal import LiveEvent
from twotower_serving.retrieval.requests import Event, RequestContext, TimeAndPlace


def encode_time_and_place(moment: TimeAndPlace, spec: Spec) -> Requests:
    return Requests(
        time=np.array([to_micros(moment.when(spec.timezone))]),
        lat=np.array([moment.lat], np.float64),
        lon=np.array([moment.lon], np.float64),
        max_km=np.array([np.inf], np.float32),
        group=np.array([NO_GROUP]),
        columns={},
    )


def encode_request(
    context: RequestContext, spec: Spec, model: Spec, catalogue: Catalogue
) -> Requests:
    """`spec` is today's, and `model` the one that the release was trained with."""
    request = encode_time_and_place(context, spec)
    columns = {"query": pl.Series("query", [context.query], pl.String)} if context.query else {}
    for name, value in (context.context or {}).items():
        if name not in (known := spec.events.features | model.events.features):
            hint = suggestion(name, known) or " The spec lists them in `events.features`."
            raise InputError(f"`context.{name}` is not a feature.{hint}")
        if value is not None and name in model.events.features:
            column = f"{model.events.prefix}.{name}"
            columns[column] = _feature(column, model.events.features[name], value)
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


def last_places(requests: Requests, history: History) -> Requests:
    """Requests with no place take that of their user's newest event with one, if there is any."""
    placed = np.append(np.flatnonzero(~np.isnan(history.lat)), history.offsets[-1])
    newest = placed[placed.searchsorted(history.offsets[:-1])]
    moved = np.isnan(requests.lat) & (newest < history.offsets[1:])
    lat, lon = requests.lat.copy(), requests.lon.copy()
    lat[moved], lon[moved] = history.lat[newest[moved]], history.lon[newest[moved]]
    return replace(requests, lat=lat, lon=lon)


def live_event(event: Event, spec: Spec) -> LiveEvent:
    placed = event.lat or event.lon  # As in the tables, (0, 0) is an unknown place.
    return LiveEvent(
        user=event.user_id,
        item=event.item_id,
        time=to_micros(event.when(spec.timezone)),
        kind=event.kind,
        lat=event.lat if placed else None,
        lon=event.lon if placed else None,
        session=event.session,
        query=event.query,
        value=event.value,
    )


def trial_events(context: RequestContext, user: str, time: int, spec: Spec) -> list[LiveEvent]:
    """A request's trial events. Their place and time default to the request's."""
    events = []
    for choice in context.trial:
        if choice.kind and choice.kind not in (kinds := spec.events.weights):
            raise InputError(f"`{choice.kind}` is not one of the kinds {', '.join(kinds)}.")
        place = context if choice.lat is None else choice
        at = to_micros(choice.when(spec.timezone)) if choice.time else time
        events.append(LiveEvent(user, choice.item_id, at, choice.kind, place.lat, place.lon))
    return events


def _feature(column: str, kind: FeatureKind, value: Any) -> pl.Series:
    if kind == "tags":
        value = value if isinstance(value, list) else [_text(value)]
    elif isinstance(value, list):
        raise InputError(f"`{column}` takes one value, not a list.")
    elif kind != "number":
        value = _text(value)
    elif isinstance(value, str):
        raise InputError(f"`{column}` should be a number.")
    else:
        value = float(value)
    return pl.Series(column, [value], FEATURE_TYPES[kind])


def _text(value: bool | float | str) -> str:
    """As the value is read from a table."""
    return str(value).lower() if isinstance(value, bool) else str(value)
