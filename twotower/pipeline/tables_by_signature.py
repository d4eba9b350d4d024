"""The tables and the stored data of a release whose signature may no longer be the spec's."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from twotower_core.data.dataset import Dataset
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.export import read_export
from twotower_features.feast_inputs.datasets import with_feast_inputs
from twotower_features.ingest.loader import MissingColumnError
from twotower_features.lookup.users import UserStore
from twotower_features.online.database import StoreDownError
from twotower_features.store.market import StoredMarket
from twotower_features.store.staged import Export
from twotower_features.store.store import EventStore
from twotower_serving.index.folders import newest_snapshot
from twotower_serving.index.snapshots import covers


def read_under(
    signature: Signature,
    spec: Spec,
    settings: Settings,
    store: EventStore,
    frames: Mapping[str, Any],
    cutoff: datetime | None = None,
    *,
    quick: bool = False,
) -> Export:
    """The tables as a release reads them, or an `InputError` if they no longer have its inputs.

    Where its column of places, kinds or search text is gone, the spec's is its new name.
    """
    try:
        export = read_export(
            spec.under(signature), settings, store, frames, cutoff, quick=quick, set_aside=False
        )
    except MissingColumnError as error:
        if (renamed := _renamed(signature, spec.signature, error.key)) == signature:
            raise
        return read_under(renamed, spec, settings, store, frames, cutoff, quick=quick)
    if gone := list(_abandoned(signature, spec.signature, export.sample)):
        raise InputError(
            f"It reads {', '.join(gone)}, which the spec and the tables no longer have."
        )
    return export


def read_past(
    signature: Signature,
    spec: Spec,
    settings: Settings,
    store: EventStore,
    frames: Mapping[str, Any],
) -> StoredMarket:
    """The tables under a signature, with the past of its Feast features, to train or score."""
    export = read_under(signature, spec, settings, store, frames)
    export = with_feast_inputs(export, signature, spec, settings, past=True, present=False)
    return replace(export.market, spec=spec.under(signature))


def has_fresh_data(spec: Spec, settings: Settings, version: str, signature: Signature) -> bool:
    """Whether the newest catalogue and the features are stored under a version's signature."""
    if not covers(spec, settings, newest_snapshot(spec, settings, version), signature):
        return False
    try:
        return UserStore(spec, settings).serves(signature)
    except StoreDownError:  # An outage must not stand in the way of a rollback.
        return True


def _renamed(signature: Signature, today: Signature, key: str) -> Signature:
    """The signature with today's column for a place, the kinds or search text, if it has one."""
    content = signature.model_dump()
    ours, theirs = content, today.model_dump()
    *sections, name = key.split(".")
    for section in sections:
        ours, theirs = ours.get(section) or {}, theirs.get(section) or {}
    if isinstance(theirs.get(name), str):
        ours[name] = theirs[name]
    return Signature.model_validate(content)


def _abandoned(signature: Signature, today: Signature, dataset: Dataset) -> Iterator[str]:
    """A release's kinds and features that the spec has dropped and the tables have no value of."""
    for kind in signature.events.weights:
        if not today.events.kind_named(kind) and kind not in dataset.events["kind"]:
            yield f"the kind `{kind}`"
    columns = dataset.events.to_dict() | dataset.items.to_dict() | dataset.users.to_dict()
    for name in signature.feature_columns:
        if name not in today.feature_columns and not columns[name].count():
            yield f"`{name}`"
