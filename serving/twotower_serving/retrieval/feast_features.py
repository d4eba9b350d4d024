"""Users' features from the company's Feast repository, for one request or for a batch."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.clock import CLOCK_SKEW, to_micros
from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.feature_log import values_as_of
from twotower_core.errors import TwotowerError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.feast_inputs.outages import FeastDownError
from twotower_features.feast_inputs.repos import repo_of

if TYPE_CHECKING:
    from twotower_features.feast_inputs.client import FeastClient, OnlineValues

_REQUEST_SECONDS = 1.0
_CONNECT_SECONDS, _MOST_CONNECT_SECONDS = 5.0, 60.0
_RESPITE_SECONDS = 1.0
_BATCH_SECONDS = 60.0  # For each call to the registry or the online store.
_USERS_AT_ONCE = 10_000

_log = logging.getLogger(__name__)


class FeastFeatures:
    """One release's connection. After a failure no request waits: a thread connects again."""

    def __init__(self, spec: Spec, settings: Settings, signature: Signature) -> None:
        """Wait for the first connection, up to a point. A store that is down raises nothing."""
        self._open = _opener(spec, settings, signature)
        self._client: FeastClient | None = None
        self._lock = threading.Lock()
        self._tried, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._connect, daemon=True).start()
        self._tried.wait()

    @property
    def working(self) -> bool:
        return self._client is not None

    def user(self, user_id: str, time: Ints, until: Ints) -> OnlineValues | None:
        """One user's values as in `FeastClient.online`, or None while the store is down or slow."""
        if (client := self._client) is None:
            return None
        try:
            return _within(_REQUEST_SECONDS, client.online, pl.Series([user_id]), time, until)
        except TwotowerError as error:
            with self._lock:
                if self._client is client:
                    _log.warning("Answering without `users.feast`. %s", error)
                    self._client = None
                    threading.Thread(target=self._connect, daemon=True).start()
            return None

    def close(self) -> None:
        self._closed.set()

    def _connect(self) -> None:
        """Open the repository afresh until its store answers in time, or this is closed."""

        def connected() -> FeastClient:
            client = self._open()
            client.ping()
            return client

        patience, trouble = _CONNECT_SECONDS, ""
        while not self._closed.is_set():
            try:
                client = _within(patience, connected)
                _within(_REQUEST_SECONDS, client.ping)  # A store that is still slow stays out.
            except Exception as error:
                if isinstance(error, _TooSlowError):  # Each such attempt leaves a thread behind.
                    patience = min(2 * patience, _MOST_CONNECT_SECONDS)
                if str(error) != trouble:
                    _log.warning("Answering without `users.feast`. %s", trouble := str(error))
                self._tried.set()
                self._closed.wait(_RESPITE_SECONDS)
            else:
                self._client = client
                if self._tried.is_set():
                    _log.info("The store of `users.feast` is back.")
                self._tried.set()
                return


def batch_features(
    spec: Spec, settings: Settings, signature: Signature, ids: pl.Series, time: Ints, until: Ints
) -> dict[str, pl.Series]:
    """Users' values at their times, from before `until`; none for a null id. An outage raises.

    The online store has only the newest, so those of the past come from the offline store.
    """
    if not signature.users.feast or ids.is_empty():
        return {}
    client = _within(_BATCH_SECONDS, _opener(spec, settings, signature))
    past = ids.is_not_null().to_numpy() & (until < to_micros(datetime.now(UTC)) - CLOCK_SKEW)
    parts, present = [], np.flatnonzero(ids.is_not_null().to_numpy() & ~past)
    for start in range(0, len(present), _USERS_AT_ONCE):
        at = present[start : start + _USERS_AT_ONCE]
        values = _within(_BATCH_SECONDS, client.online, ids[at], time[at], until[at])
        past[at] = values.too_new
        parts.append(pl.DataFrame({"row": at, **values.columns}).filter(~values.too_new))
    if len(at := np.flatnonzero(past)):
        span = int(time[at].min()), int(time[at].max())
        logs = [client.offline(view, ids[at].unique(), *span) for view in client.views]
        parts.append(pl.DataFrame({"row": at, **values_as_of(logs, ids[at], time[at])}))
    kinds = {name: KINDS[kind].dtype for name, kind in signature.users.feast_columns.items()}
    found = pl.concat([pl.DataFrame(schema={"row": pl.Int64, **kinds}), *parts], how="diagonal")
    rows = pl.DataFrame({"row": np.arange(len(ids))})
    return rows.join(found, "row", "left", maintain_order="left").drop("row").to_dict()


class _TooSlowError(FeastDownError):
    """A call was given up on, and may still be running."""


def _opener(spec: Spec, settings: Settings, signature: Signature) -> Callable[[], FeastClient]:
    """What opens a client. Feast is imported now, so that this counts against no time limit."""
    from twotower_features.feast_inputs.client import FeastClient

    return lambda: FeastClient(repo_of(spec, settings, signature.users), signature.users)


def _within[Result](seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
    """A call's result, if it comes in time. Unlike a pool's, its thread cannot hold up an exit."""
    result: Future[Result] = Future()

    def call() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    # In steps, so that a time in which this whole process stood still counts as only one.
    if not any(wait([result], seconds / 10).done for _ in range(10)):
        raise _TooSlowError(f"The store of `users.feast` did not answer in {seconds:g} s.")
    return result.result()
