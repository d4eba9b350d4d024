"""Bounding the offline store."""

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.pinned_views import pinned_views
from twotower_features.materialization.writer import writing
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING, all_views

KEPT_SNAPSHOTS = 720  # A month of hourly ones.
KEPT_EMBEDDINGS = 30  # Each of these snapshots has nearly every row.
KEPT_PINNED = 24  # Only the newest rows are read, but merging rewrites every user.


def prune(spec: Spec, settings: Settings) -> None:
    """Merge old snapshots. Lookups at times before the kept ones may become null."""
    with writing(spec, settings) as writer:
        for view in all_views(spec):
            keep = KEPT_EMBEDDINGS if view in (USER_EMBEDDING, ITEM_EMBEDDING) else KEPT_SNAPSHOTS
            writer.offline.table(view).fold(keep)
        for view in pinned_views(writer):
            writer.offline.table(view).fold(KEPT_PINNED)
