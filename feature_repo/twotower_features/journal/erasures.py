"""Who has been erased: a hash of each id, in the database and in the home."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import polars as pl

from twotower_core.normalization import normalize_label
from twotower_core.runtime.files import write_text
from twotower_features.journal.entries import entry_table
from twotower_features.online.database import LIVE_EVENTS, Database, user_prefix
from twotower_features.views import USER_HISTORY

ERASED = "erased"

_NORMALIZED = "normalized\n"  # A file's content. 0.1.0 left them empty, and hashed ids as written.


@dataclass(frozen=True)
class Erasures:
    """The files outlive an emptied or changed database. Its set reaches hosts without the home."""

    repo: Path
    database: Database

    def add(self, user: str) -> None:
        """Note an erasure, and delete the user's journal entries and online values."""
        write_text(self._folder / _pseudonym(user), _NORMALIZED)
        self.database.add(ERASED, [_pseudonym(user)])
        self._delete(spellings(user))

    def among(self, users: Iterable[str], *, home_only: bool = False) -> set[str]:
        """Those of a few users who have been erased; with `home_only`, by the files alone."""
        owners = {_pseudonym(each): user for user in users for each in spellings(user)}
        erased = set() if home_only else self.database.among(ERASED, list(owners))
        if self._folder.exists():
            erased |= {each for each in owners if (self._folder / each).exists()}
        return {owners[each] for each in erased}

    def mask(self, users: pl.Series, *, home_only: bool = False) -> pl.Series:
        """Whether each user of a column has been erased; with `home_only`, by the files alone."""
        sizes = {file.name: file.stat().st_size for file in self._files()}
        erased = {*(() if home_only else self.database.members(ERASED)), *sizes}
        distinct = users.drop_nulls().unique().to_list() if erased else []
        if all(map(sizes.get, erased)):
            return users.is_in([user for user in distinct if _pseudonym(user) in erased])
        found = [user for user in distinct if erased.intersection(map(_pseudonym, spellings(user)))]
        return users.is_in(found)

    def count(self) -> int:
        return len({*self.database.members(ERASED), *(file.name for file in self._files())})

    def catch_up(self) -> None:
        """Apply the erasures that the database missed, as one that is new or restored has."""
        if missed := {file.name for file in self._files()} - {*self.database.members(ERASED)}:
            live = entry_table(self.database.members(LIVE_EVENTS))["user"]
            for users in chain([live], map(pl.Series, self.database.pages(USER_HISTORY))):
                self._delete(users.filter(self.mask(users)).unique().to_list())
            self.database.add(ERASED, missed)

    @property
    def _folder(self) -> Path:
        return self.repo / ERASED

    def _files(self) -> list[Path]:
        return list(self._folder.glob("[!.]*"))

    def _delete(self, users: list[str]) -> None:
        for user in users:
            self.database.remove(LIVE_EVENTS, self.database.members(LIVE_EVENTS, user_prefix(user)))
        if users:
            self.database.erase(users)


def spellings(user: str) -> list[str]:
    """An id, and the other ways in which 0.1.0, which did not normalize ids, may have stored it."""
    others = [f" {user}", f"{user} ", unicodedata.normalize("NFD", user), user.replace(" ", "\xa0")]
    if user.removeprefix("-").isdecimal():
        others += [user + zeros for zeros in (".0", ".00", ",0", ",00")]
    return [user, *(each for each in others if each != user and normalize_label(each) == user)]


def _pseudonym(user: str) -> str:
    return hashlib.sha256(user.encode()).hexdigest()
