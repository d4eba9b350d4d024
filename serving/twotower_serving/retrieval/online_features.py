"""The online store as serving sees it: when it is down, users are cold and closures stand."""

import logging
import time
from collections.abc import Sequence

from twotower_core.arrays import Ints
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_features.lookup.users import UserFeatures, UserStore
from twotower_features.online.database import FeaturesMissingError, StoreDownError
from twotower_serving.index.index import Index

_RESPITE_SECONDS = 1.0  # After a failure, requests do not each wait for a time-out of their own.

_log = logging.getLogger(__name__)


class OnlineFeatures:
    """A process's connection to the online store, which outlasts releases."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self.users = UserStore(spec, settings)
        self.journal = Journal(spec, settings)
        self._closed: frozenset[str] = frozenset()
        self._failed_at: float | None = None
        self._signature: Signature | None = None  # Of the release that last asked for a user.
        self._missing = False
        self._checked_at = 0.0

    @property
    def working(self) -> bool:
        """Whether the store answers, and has features for the release that is being served."""
        return self._failed_at is None and not self._missing

    def user(
        self, user_id: str, time: Ints, index: Index, seen: bool, trial: Sequence[LiveEvent]
    ) -> UserFeatures | None:
        """One user's features, or None while the store is down or has none for the release."""
        self._signature = signature = index.release.signature
        if not self._worth_trying():
            return None
        try:
            found = self.users.read(
                [user_id], time, index.catalogue, signature, seen=seen, trial=trial
            )
        except FeaturesMissingError:
            found = None
        except StoreDownError as error:
            self._fail(error)
            return None
        self._set_missing(found is None)
        return found

    def is_erased(self, user_id: str) -> bool:
        """Whether a user has been erased. While the store is down, the home's record decides."""
        if self._worth_trying():
            try:
                return self.journal.is_erased(user_id)
            except StoreDownError as error:
                self._fail(error)
        return self.journal.is_erased(user_id, home_only=True)

    def closed(self) -> frozenset[str]:
        """The items closed through the API, as last known. This is also what notices a recovery."""
        if self._worth_trying():
            try:
                self._closed = self.journal.closed()
                self._check_features()
            except StoreDownError as error:
                self._fail(error)
            else:
                if self._failed_at is not None:
                    _log.info("The online store is back.")
                    self._failed_at = None
        return self._closed

    def _check_features(self) -> None:
        """Notice features going or coming while no request asks for a user."""
        if self._signature and time.monotonic() > self._checked_at + _RESPITE_SECONDS:
            self._set_missing(not self.users.serves(self._signature))

    def _set_missing(self, missing: bool) -> None:
        if missing and not self._missing:
            _log.warning("Answering without users' features. %s", FeaturesMissingError())
        elif self._missing and not missing:
            _log.info("The online store has the release's features again.")
        self._missing, self._checked_at = missing, time.monotonic()

    def _worth_trying(self) -> bool:
        failed_at = self._failed_at
        return failed_at is None or time.monotonic() > failed_at + _RESPITE_SECONDS

    def _fail(self, error: StoreDownError) -> None:
        if self._failed_at is None:
            _log.warning("Answering without users' features. %s", error)
        self._failed_at = time.monotonic()
