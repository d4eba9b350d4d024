"""Reading the tables again for a release whose signature is no longer the spec's."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from twotower_core.data.dataset import Dataset
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.export import read_export
from twotower_features.ingest.reader import IngestResult


def read_under(
    signature: Signature,
    spec: Spec,
    settings: Settings,
    frames: Mapping[str, Any],
    cutoff: datetime | None = None,
) -> IngestResult:
    """The tables as a release reads them, or an `InputError` if they no longer have its inputs."""
    export = read_export(spec.under(signature), settings, frames, cutoff, set_aside=False)
    if gone := list(_abandoned(signature, spec.signature, export.dataset)):
        raise InputError(
            f"It reads {', '.join(gone)}, which the spec and the tables no longer have."
        )
    return export


def _abandoned(signature: Signature, today: Signature, dataset: Dataset) -> Iterator[str]:
    """A release's kinds and features that the spec has dropped and the tables have no value of."""
    for kind in signature.events.weights:
        if not today.events.kind_named(kind) and kind not in dataset.events["kind"]:
            yield f"the kind `{kind}`"
    columns = dataset.events.to_dict() | dataset.items.to_dict() | dataset.users.to_dict()
    for name in signature.feature_columns:
        if name not in today.feature_columns and not columns[name].count():
            yield f"`{name}`"
