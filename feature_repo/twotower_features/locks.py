"""A spec's locks, which hold among all the processes that work on its data.

With Redis and a storage, homes may be separate, and a lock is a lease in Redis. Otherwise there is
one home, and a lock is a file in it. Neither kind may be taken twice by one holder, unless shared.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from twotower_core.runtime.locks import lock, try_lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec


@contextmanager
def hold(spec: Spec, settings: Settings, name: str, *, shared: bool = False) -> Iterator[None]:
    """Wait for a lock, and hold it through a block.

    Raises `StoreDownError` if Redis cannot be asked. If a lease is lost, so does the block's next
    write to a `Storage`, or else its end.
    """
    with _taken(spec, settings, name, shared, wait=True):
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
    elif file := (lock if wait else try_lock)(settings.state(spec) / f"{name}.lock", shared=shared):
        with file:
            yield True
    else:
        yield False
