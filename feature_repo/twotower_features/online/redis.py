"""Feast's Redis layout: one hash for each entity, with a field for each feature of each view."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import islice
from typing import Any

import mmh3
import redis
from google.protobuf.timestamp_pb2 import Timestamp

from twotower_core.errors import InputError
from twotower_core.spec import Spec
from twotower_features.online.database import (
    EMPTY,
    FORMAT,
    LIVE_EVENTS,
    Database,
    Feature,
    Notes,
    Sets,
    StoreDownError,
    refuse_newer,
    user_prefix,
)
from twotower_features.online.feast_encoding import entity_key, entity_keys, entity_of, key_prefix
from twotower_features.online.patience import patience
from twotower_features.views import USER_ID, View

_COMMANDS_A_TRIP = 1_000
_USER_KEY = key_prefix(USER_ID)

Command = Sequence[str | bytes | int]


def connection_pool(url: str, **options: Any) -> redis.ConnectionPool:
    try:
        return redis.ConnectionPool.from_url(url, **options)
    except ValueError:
        raise InputError(
            "TWOTOWER_REDIS_URL should look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]."
        ) from None


class RedisDatabase(Database):
    def __init__(self, spec: Spec, url: str, timeout_s: float) -> None:
        self._pool = cache(partial(_limited_pool, url, timeout_s))
        self._pool(math.inf)  # This refuses a malformed address.
        self._project = spec.slug.encode()
        self._ours = f"twotower:{spec.slug}:"
        self._notes = self._ours + "notes"
        self._format_checked = False

    def read_users(
        self,
        users: Sequence[str],
        features: tuple[Feature, ...],
        notes: tuple[str, ...],
        most: int = -1,
    ) -> tuple[list[Sequence[Any]], Notes]:
        fields, journal = _fields(features), self._ours + LIVE_EVENTS
        commands: list[Command] = []
        for user in users:
            # In this order: a materialization drops a live event only after storing its row.
            start, stop = _bounds(user_prefix(user))
            commands.append(("ZREVRANGEBYLEX", journal, stop, start, "LIMIT", 0, most))
            commands.append(("HMGET", entity_key(_USER_KEY, user) + self._project, *fields))
        *replies, noted = self._send([*commands, ("HMGET", self._notes, *notes)])
        rows: list[Sequence[Any]] = [
            (b",".join(live).decode() or None, *values)
            for live, values in zip(replies[::2], replies[1::2], strict=True)
        ]
        return rows, _texts(noted)

    def create(self, view: View) -> None:
        """A view needs nothing of its own here."""

    def write(
        self, view: View, ids: Sequence[str], values: Mapping[str, Sequence[bytes]], time: datetime
    ) -> None:
        stamp = Timestamp()
        stamp.FromDatetime(time)
        columns: list[Sequence[bytes]] = [[b"HSET"] * len(ids), self._keys(view, ids)]
        columns += [[_stamp_field(view)] * len(ids), [stamp.SerializeToString()] * len(ids)]
        for name, column in values.items():
            columns += [[_field(view.name, name)] * len(ids), column]
        self._send(zip(*columns, strict=True))

    def delete(self, view: View, ids: Sequence[str], features: Sequence[str]) -> None:
        fields = [_stamp_field(view), *(_field(view.name, name) for name in features)]
        self._send(("HDEL", key, *fields) for key in self._keys(view, ids))

    def ids(self, view: View) -> Iterator[str]:
        return self._scan(key_prefix(view.key))

    def erase(self, users: Sequence[str]) -> None:
        self._send(("DEL", entity_key(_USER_KEY, user) + self._project) for user in users)

    def change(
        self, *, added: Sets = EMPTY, removed: Sets = EMPTY, notes: Mapping[str, str] = EMPTY
    ) -> None:
        commands: list[Command] = [("HSET", self._notes, *note) for note in notes.items()]
        for name, members in added.items():
            commands += (("ZADD", self._ours + name, 0, member) for member in members)
        for name, members in removed.items():
            commands += (("ZREM", self._ours + name, member) for member in members)
        if commands:  # Redis refuses a whole transaction if it lacks the memory for any of it.
            self._check_format()
            *_, replies = self._round_trip([("MULTI",), *commands, ("EXEC",)])
            if errors := [reply for reply in replies if isinstance(reply, redis.RedisError)]:
                raise _down(errors[0])

    def remove(self, name: str, members: Iterable[str]) -> None:
        self._send(("ZREM", self._ours + name, member) for member in members)

    def members(self, name: str, prefix: str = "") -> list[str]:
        """The members, read in pages since Redis answers nobody else during a command."""
        key, (start, stop) = self._ours + name, _bounds(prefix)
        found: list[bytes] = []
        while page := self._send([("ZRANGEBYLEX", key, start, stop, "LIMIT", 0, 10_000)])[0]:
            found += page
            start = b"(" + page[-1]
        return [member.decode() for member in found]

    def count(self, name: str, first_prefix: str, last_prefix: str) -> int:
        start, stop = _bounds(first_prefix)[0], _bounds(last_prefix)[1]
        return int(*self._send([("ZLEXCOUNT", self._ours + name, start, stop)]))

    def among(self, name: str, candidates: Sequence[str]) -> set[str]:
        scores = self._send(("ZSCORE", self._ours + name, each) for each in candidates)
        return {each for each, score in zip(candidates, scores, strict=True) if score is not None}

    def notes(self, names: Sequence[str]) -> Notes:
        return _texts(*self._send([("HMGET", self._notes, *names)]))

    def note_names(self) -> list[str]:
        return [name.decode() for name in self._send([("HKEYS", self._notes)])[0]]

    def delete_note(self, name: str) -> None:
        self._send([("HDEL", self._notes, name)])

    def set_note(self, name: str, value: str) -> None:
        self._send([("HSET", self._notes, name, value)])

    def _keys(self, view: View, ids: Sequence[str]) -> list[bytes]:
        return [key + self._project for key in entity_keys(view.key, ids)]

    def _scan(self, prefix: bytes) -> Iterator[str]:
        cursor, pattern = b"0", prefix + b"*" + self._project
        while True:
            ((cursor, keys),) = self._send([("SCAN", cursor, "MATCH", pattern, "COUNT", 5_000)])
            for key in keys:
                entity = entity_of(prefix, key.removesuffix(self._project))
                if entity_key(prefix, entity) + self._project == key:  # Not `other_<project>`'s.
                    yield entity
            if cursor == b"0":
                return

    def _check_format(self) -> None:
        if not self._format_checked:
            (found,) = self._round_trip([("GET", self._ours + "format")])
            if found is None:
                self._round_trip([("SETNX", self._ours + "format", FORMAT)])
            refuse_newer(int(found or FORMAT))
            self._format_checked = True

    def _send(self, commands: Iterable[Command]) -> list[Any]:
        self._check_format()
        commands, replies = iter(commands), []
        while batch := list(islice(commands, _COMMANDS_A_TRIP)):
            replies += self._round_trip(batch)
        return replies

    def _round_trip(self, commands: list[Command]) -> list[Any]:
        """A pipeline, without the cost that redis-py's adds to each command."""
        pool = self._pool(patience(math.inf))
        try:
            connection = pool.get_connection()
            try:
                connection.send_packed_command(connection.pack_commands(commands))
                return [connection.read_response() for _ in commands]
            except BaseException:
                connection.disconnect()  # Unread replies would go to its next user.
                raise
            finally:
                pool.release(connection)
        except redis.RedisError as error:
            raise _down(error) from error


def _limited_pool(url: str, timeout_s: float, limit_s: float) -> redis.ConnectionPool:
    """Connections that wait as long as the URL says, or else `timeout_s`, but within a limit."""
    pool = connection_pool(url, protocol=2)
    options = pool.connection_kwargs
    for name in ("socket_timeout", "socket_connect_timeout"):
        options[name] = min(options.get(name, timeout_s), limit_s)
    return pool


def _bounds(prefix: str) -> tuple[bytes, bytes]:
    """The range of the members that begin with a prefix."""
    start = b"[" + prefix.encode()
    return start, start + b"\xff"


def _down(error: redis.RedisError) -> StoreDownError:
    return StoreDownError(f"Cannot use Redis (TWOTOWER_REDIS_URL): {error}")


def _texts(values: list[bytes | None]) -> Notes:
    return tuple(None if value is None else value.decode() for value in values)


def _stamp_field(view: View) -> bytes:
    return f"_ts:{view.name}".encode()


def _field(view: str, name: str) -> bytes:
    return mmh3.hash(f"{view}:{name}", signed=False).to_bytes(4, "little")


@cache
def _fields(features: tuple[Feature, ...]) -> list[bytes]:
    return [_field(*feature) for feature in features]
