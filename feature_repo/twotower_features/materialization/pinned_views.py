"""Keeping the users' features of releases whose signature is no longer the spec's.

The order of writes makes a kill safe anywhere: the pinned views, the layout, the plain views, the
layout again, and last the removal of what the layout no longer names.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from twotower_core.runtime.progress import Progress
from twotower_core.spec.signature import Signature
from twotower_features.materialization.changes import Computation
from twotower_features.materialization.writer import Writer
from twotower_features.online.layout import (
    LAYOUT,
    Layout,
    is_history,
    is_key,
    plain_view,
    view_keys,
)
from twotower_features.store.market import StoredMarket
from twotower_features.views import USER_ID, View


@contextmanager
def pinning(
    writer: Writer,
    own: Signature,
    kept: Sequence[Signature],
    sources: Mapping[str, StoredMarket],
    pinned: Mapping[str, Computation],
    cutoff: datetime,
    progress: Progress,
) -> Iterator[None]:
    """Serve the `kept` signatures from views of their own while the block writes the plain ones.

    `sources` has the tables for each key that can be brought up to date, `own`'s among them, and
    `pinned` has the rows of the others.
    """
    own_keys = view_keys(own)
    kept_keys = sorted({key for signature in kept for key in view_keys(signature)})
    stored = Layout.read(writer.database)
    # Views without keys were serving the kept releases, and may not suit the spec.
    unsuited = stored.unkeyed_precision and kept
    layout = stored.only(kept_keys if unsuited else [*kept_keys, *own_keys])
    views, precisions = dict(layout.views), dict(layout.precisions)
    for key, market in sources.items():
        if is_history(key):
            precisions[key] = market.precision.unit

    def note() -> None:
        revised = Layout(views=views, precisions=precisions, revision=uuid.uuid4().hex)
        writer.note(LAYOUT, revised.model_dump_json())

    note()
    for key in kept_keys:
        if key in own_keys:
            continue
        if key in pinned:
            writer.update(pinned[key], cutoff, True, progress)
        elif views.get(key) == plain_view(key):
            writer.copy(_named(plain_view(key)), _named(key))
        else:
            continue
        views[key] = key
        note()
    yield
    if any(views.get(key) != plain_view(key) for key in own_keys):
        views |= {key: plain_view(key) for key in own_keys}
        note()
    noted = map(_named, filter(is_key, writer.database.note_names()))
    for view in [*noted, *pinned_views(writer)]:
        if view.name not in views.values():
            writer.drop(view)


def pinned_views(writer: Writer) -> list[View]:
    """The pinned views that have offline files, without their features."""
    return [_named(name) for name in writer.offline.folder.children() if is_key(name)]


def _named(name: str) -> View:
    return View(name, USER_ID, "", {})
