"""A spec's locks, which hold among all the processes that work on its data.

With Redis and a storage, homes may be separate, and a lock is a lease in Redis. Otherwise there is
one home, and a lock is a file in it. Neither kind may be taken twice by one holder, unless shared.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from twotower_core.runtime.locks import lock, try_lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.online.database import StoreDownError

_log = logging.getLogger(__name__)


@contextmanager
def hold(
    spec: Spec, settings: Settings, name: str, *, shared: bool = False, despite_outage: bool = False
) -> Iterator[None]:
    """Wait for a lock, and hold it through a block.

    If a lease is lost, the block's next write to a `Storage` raises `StoreDownError`, or else its
    end does. It is also raised if Redis cannot be asked, unless the block is to go on
    `despite_outage`, under a lock that holds only in this home.
    """
    with ExitStack() as held:
        try:
            held.enter_context(_taken(spec, settings, name, shared, wait=True))
        except StoreDownError as error:
            if not despite_outage:
                raise
            _log.warning("Going on with a lock that other machines do not see. %s", error)
            held.enter_context(lock(_file(spec, settings, name), shared=shared))
        yield


def try_hold(
    spec: Spec, settings: Settings, name: str, *, shared: bool = False
) -> AbstractContextManager[bool]:
    """As `hold`, but it never waits, and tells the block whether the lock is held."""
    return _taken(spec, settings, name, shared, wait=False)


@contextmanager
def _taken(spec: Spec, settings: Settings, name: str, shared: bool, wait: bool) -> Iterator[bool]:
    if settings.redis_url and settings.storage_uri:
        from twotower_features.online.leases import Lease

        with Lease(settings.redis_url, spec, name, shared).taken(wait) as is_held:
            yield is_held
    elif file := (lock if wait else try_lock)(_file(spec, settings, name), shared=shared):
        with file:
            yield True
    else:
        yield False


def _file(spec: Spec, settings: Settings, name: str) -> Path:
    return settings.folder("state", spec.slug) / f"{name}.lock"
