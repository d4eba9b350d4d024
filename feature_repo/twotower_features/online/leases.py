"""Locks in Redis, held for as long as their holders renew them.

redis-py's own lock cannot be shared. Here a lock is a sorted set of its holders, each scored with
the time at which its lease ends by Redis's clock. Only the next taker removes one whose lease has
ended, so a holder that is still in the set after an outage has been the holder all along.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import redis

from twotower_core.runtime.locks import under_lease
from twotower_core.spec import Spec
from twotower_features.online.database import StoreDownError
from twotower_features.online.redis import connection_pool

LEASE_S = 30.0
_RENEWALS = 6  # In the length of a lease.
_TIMEOUT_S, _POLL_S = 5, 0.1

# The key is the lock. The arguments are the holder, the lease's seconds, and whether to take it.
_TAKE_OR_RENEW = """
local holder, now = ARGV[1], redis.call('TIME')
now = now[1] + now[2] / 1e6
if not redis.call('ZSCORE', KEYS[1], holder) then
    if ARGV[3] == '0' then return 0 end
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
    local other = redis.call('ZRANGE', KEYS[1], 0, 0)[1]
    if other and not (other:find('^shared') and holder:find('^shared')) then return 0 end
end
redis.call('ZADD', KEYS[1], now + ARGV[2], holder)
return 1
"""


class Lease:
    """One holder's claim to one of a spec's locks."""

    def __init__(self, url: str, spec: Spec, name: str, shared: bool) -> None:
        pool = connection_pool(url, socket_timeout=_TIMEOUT_S, socket_connect_timeout=_TIMEOUT_S)
        self._redis = redis.Redis.from_pool(pool)
        self._name, self._key = name, f"twotower:{spec.slug}:lock:{name}"
        self._holder = f"{'shared' if shared else 'exclusive'}-{uuid.uuid4().hex}"
        self._sure_until = 0.0  # Half the lease, which leaves a write time to arrive.

    @contextmanager
    def taken(self, wait: bool) -> Iterator[bool]:
        """Yield whether the lock is held. If so, a thread renews it until the block ends."""
        with self._redis:
            while not (is_held := self._ask(take=True)) and wait:
                time.sleep(_POLL_S)
            if not is_held:
                yield False
                return
            ended = threading.Event()
            threading.Thread(target=self._renew_until, args=[ended], daemon=True).start()
            try:
                with under_lease(self._check):
                    yield True
                self._check()
            finally:
                ended.set()
                with suppress(redis.RedisError):  # Then it runs out.
                    self._redis.zrem(self._key, self._holder)

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(LEASE_S / _RENEWALS):
            with suppress(StoreDownError):
                self._ask(take=False)

    def _check(self) -> None:
        if time.monotonic() >= self._sure_until and not self._ask(take=False):
            raise StoreDownError(
                f"This process has lost the lock `{self._name}`: it could not reach Redis for "
                f"{LEASE_S:.0f} seconds, or Redis was emptied. It has stopped writing. Run again."
            )

    def _ask(self, *, take: bool) -> bool:
        """Whether the lock is ours for another lease."""
        asked = time.monotonic()
        try:
            answer = self._redis.eval(
                _TAKE_OR_RENEW, 1, self._key, self._holder, LEASE_S, int(take)
            )
        except redis.RedisError as error:
            raise StoreDownError(
                f"Cannot use Redis (TWOTOWER_REDIS_URL) for the lock `{self._name}`: {error}"
            ) from error
        self._sure_until = asked + LEASE_S / 2 if answer else 0.0
        return bool(answer)
