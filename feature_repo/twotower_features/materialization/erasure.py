"""Erasing a user from the feature store."""

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.erasures import spellings
from twotower_features.journal.journal import Journal
from twotower_features.materialization.embeddings import erase_from_export
from twotower_features.materialization.pinned_views import pinned_views
from twotower_features.materialization.rolling_window import erase_expired
from twotower_features.materialization.writer import writing
from twotower_features.store.store import EventStore
from twotower_features.views import USER_ID, all_views


def erase_user(spec: Spec, settings: Settings, user_id: str) -> None:
    """Remove a user from the journal, every view and the event store, and keep them out."""
    journal, stored_as = Journal(spec, settings), spellings(user_id)
    with writing(spec, settings) as writer:
        before = journal.erasures()
        journal.erase(user_id)
        erasures = before, journal.erasures()
        for view in [*all_views(spec), *pinned_views(writer)]:
            if view.key == USER_ID:
                writer.erase(view, stored_as)
        erase_expired(writer.repo, stored_as)
        erase_from_export(writer.repo, stored_as)
    EventStore.of(spec, settings).erase(stored_as, erasures)
