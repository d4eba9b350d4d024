"""The online store as serving sees it: when it is down, users are cold and closures stand."""

import logging
import time
from collections.abc import Callable, Sequence

from twotower_core.arrays import Ints
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.journal import LiveEvent
from twotower_features.lookup.users import UserFeatures, UserStore
from twotower_features.online.database import FeaturesMissingError, StoreDownError
from twotower_features.online.patience import require_blocking, waiting_at_most
from twotower_serving.index.index import Index
from twotower_serving.retrieval.breaker import Breaker

_READ_SECONDS = 1.0
_CHECK_SECONDS = 1.0  # Between looks at whether the release's features are stored.

_log = logging.getLogger(__name__)


class OnlineFeatures:
    """A process's connection to the online store, which outlasts releases. Close it."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self.users = UserStore(spec, settings)
        self.journal = self.users.journal
        self.breaker = Breaker(
            waiting_at_most(_READ_SECONDS)(self._refresh),
            tripped="Answering without users' features.",
            recovered="The online store is back.",
        )
        self._closed: frozenset[str] = frozenset()
        self._signature: Signature | None = None  # Of the release that last asked for a user.
        self._missing = False
        self._checked_at = 0.0

    @property
    def working(self) -> bool:
        """Whether the store answers, and has features for the release that is being served."""
        return self.breaker.trouble is None and not self._missing

    def read[Result](self, call: Callable[[], Result]) -> Result | None:
        """What a call reads from the store, or None: at once, if that is known to be down."""
        if self.breaker.trouble is None:
            try:
                with waiting_at_most(_READ_SECONDS):
                    return call()
            except FeaturesMissingError:
                self._set_missing(True)
            except StoreDownError as error:
                require_blocking()  # Only a call that had its full time shows the store to be down.
                self.breaker.trip(error)
        return None

    def user(
        self, user_id: str, time: Ints, index: Index, seen: bool, trial: Sequence[LiveEvent]
    ) -> UserFeatures | None:
        """One user's features, or None while the store is down or has none for the release."""
        self._signature = signature = index.release.signature
        catalogue = index.catalogue
        found = self.read(
            lambda: self.users.read([user_id], time, catalogue, signature, seen=seen, trial=trial)
        )
        if found is not None:
            self._set_missing(False)
        return found

    def is_erased(self, user_id: str) -> bool:
        """Whether a user has been erased. While the store is down, the home's record decides."""
        erased = self.read(lambda: self.journal.is_erased(user_id))
        return self.journal.is_erased(user_id, home_only=True) if erased is None else erased

    def closed(self) -> frozenset[str]:
        """The items closed through the API, as last known."""
        closed = self.read(self._refresh)
        return self._closed if closed is None else closed

    def close(self) -> None:
        self.breaker.stop()

    def _refresh(self) -> frozenset[str]:
        """Read the closures, and notice features going or coming while nobody asks for a user."""
        self._closed = closed = self.journal.closed()
        if self._signature and time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._set_missing(not self.users.serves(self._signature))
        return closed

    def _set_missing(self, missing: bool) -> None:
        if missing and not self._missing:
            _log.warning("Answering without users' features. %s", FeaturesMissingError())
        elif self._missing and not missing:
            _log.info("The online store has the release's features again.")
        self._missing, self._checked_at = missing, time.monotonic()
