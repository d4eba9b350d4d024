"""Blocks: some sessions of one period, with all that training needs to know of them and no ids."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl
from safetensors.numpy import load, save

from twotower_core.arrays import Ints
from twotower_core.data.event_log import EventLog
from twotower_core.data.request_batch import Requests
from twotower_core.data.sessions import Sessions
from twotower_core.model.vocabulary import Encoded
from twotower_core.ragged import offsets_of, owners_of, ranges

_NO_IDS = pl.Series(dtype=pl.String)


@dataclass(frozen=True)
class Block:
    log: EventLog
    sessions: Sessions
    contexts: Encoded  # The distinct ones.
    context: Ints  # Each session's row among them.
    minute: Ints  # Each session's local time.

    def part(self, rows: Ints, history: int) -> Self:
        """Some sessions, with only their own events and the `history` before each."""
        log, sessions = self.log, self.sessions.take(rows)
        users, user = np.unique(sessions.user, return_inverse=True)
        first, last = log.offsets[users + 1], log.offsets[users]
        np.minimum.at(first, user, sessions.history_end - history)
        owner = user[owners_of(sessions.offsets)]
        np.maximum.at(last, owner, sessions.events + 1)
        first = np.maximum(first, log.offsets[users])
        offsets, at = offsets_of(last - first), ranges(first, last - first)
        shift = offsets[:-1] - first
        contexts, context = np.unique(self.context[rows], return_inverse=True)
        return type(self)(
            replace(log.take(at, offsets), user_ids=_NO_IDS),
            replace(
                sessions,
                user=user,
                history_end=sessions.history_end + shift[user],
                events=sessions.events + shift[owner],
            ),
            self.contexts.take(contexts),
            context,
            self.minute[rows],
        )

    def reordered(self, rows: Ints) -> Self:
        sessions, context, minute = self.sessions.take(rows), self.context[rows], self.minute[rows]
        return replace(self, sessions=sessions, context=context, minute=minute)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        shifted, contexts, users, events, rows = [], [], 0, 0, 0
        for part in parts:
            own = part.sessions
            shifted.append(
                replace(
                    own,
                    user=own.user + users,
                    history_end=own.history_end + events,
                    events=own.events + events,
                )
            )
            contexts.append(part.context + rows)
            users, events = users + len(part.log.offsets) - 1, events + len(part.log.item)
            rows += len(part.contexts.dense)
        return cls(
            concatenated([part.log for part in parts]),
            replace(
                concatenated(shifted), requests=concatenated([each.requests for each in shifted])
            ),
            concatenated([part.contexts for part in parts]),
            np.concatenate(contexts),
            np.concatenate([part.minute for part in parts]),
        )

    def to_bytes(self) -> bytes:
        groups = {"block": self, "requests": self.sessions.requests}
        groups |= {"log": self.log, "sessions": self.sessions, "contexts": self.contexts}
        return save(
            {
                f"{group}.{name}": np.ascontiguousarray(array)
                for group, holder in groups.items()
                for name, array in arrays_of(holder).items()
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        groups: dict[str, dict[str, Any]] = {}
        for key, array in load(content).items():
            group, _, name = key.partition(".")
            groups.setdefault(group, {})[name] = array
        return cls(
            EventLog(_NO_IDS, **groups["log"]),
            Sessions(Requests(**groups["requests"], columns={}), **groups["sessions"]),
            Encoded(**groups["contexts"]),
            **groups["block"],
        )


def arrays_of(holder: Any) -> dict[str, Any]:
    """The fields of a dataclass that are arrays."""
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def concatenated[Arrays: (EventLog, Sessions, Requests, Encoded)](
    holders: Sequence[Arrays],
) -> Arrays:
    """The arrays end to end, where those named `offsets` are a ragged array's."""
    joined: dict[str, Any] = {}
    for name in arrays_of(holders[0]):
        arrays = [getattr(holder, name) for holder in holders]
        if name == "offsets":
            joined[name] = offsets_of(np.concatenate(list(map(np.diff, arrays))))
        else:
            joined[name] = np.concatenate(arrays)
    return replace(holders[0], **joined)
