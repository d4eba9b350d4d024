"""Erasing a user from the feature store."""

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.erasures import spellings
from twotower_features.journal.journal import Journal
from twotower_features.materialization.embeddings import erase_from_export
from twotower_features.materialization.pinned_views import pinned_views
from twotower_features.materialization.rolling_window import erase_expired
from twotower_features.materialization.writer import writing
from twotower_features.views import USER_ID, all_views


def erase_user(spec: Spec, settings: Settings, user_id: str) -> None:
    """Remove a user from the journal and from every view, and keep them out from now on."""
    with writing(spec, settings) as writer:
        Journal(spec, settings).erase(user_id)
        stored_as = spellings(user_id)
        for view in [*all_views(spec), *pinned_views(writer.repo)]:
            if view.key == USER_ID:
                writer.erase(view, stored_as)
        erase_expired(writer.repo, stored_as)
        erase_from_export(writer.repo, stored_as)
