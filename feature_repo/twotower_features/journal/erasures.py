"""Who has been erased: a hash of each id, in the database and in the storage."""

import hashlib
import logging
import unicodedata
from collections.abc import Iterable
from itertools import chain

import polars as pl

from twotower_core.normalization import normalize_label
from twotower_core.runtime.storage import StorageError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.entries import entry_table
from twotower_features.online.database import LIVE_EVENTS, Database, user_prefix
from twotower_features.repository import repo_storage
from twotower_features.views import USER_HISTORY

ERASED = "erased"

_NORMALIZED = b"normalized\n"  # A file's content. 0.1.0 left them empty, and hashed ids as written.

_log = logging.getLogger(__name__)


class Erasures:
    """The files outlive an emptied or changed database. Its set is what requests can wait for.

    The files of a storage are listed once, since later erasures are in the database too.
    """

    def __init__(self, spec: Spec, settings: Settings, database: Database) -> None:
        self.database = database
        self._folder = repo_storage(spec, settings) / ERASED
        self._in_home = None if settings.storage_uri else self._folder.path
        self._listed: dict[str, int] | None = None
        self._is_out_of_reach = False

    def add(self, user: str) -> None:
        """Note an erasure, and delete the user's journal entries and online values."""
        self._folder.write(_pseudonym(user), _NORMALIZED)
        self._listed = None
        self.database.add(ERASED, [_pseudonym(user)])
        self._delete(spellings(user))

    def among(self, users: Iterable[str], *, home_only: bool = False) -> set[str]:
        """Those of a few users who have been erased; with `home_only`, by the files alone."""
        owners = {_pseudonym(each): user for user in users for each in spellings(user)}
        erased = set() if home_only else self.database.among(ERASED, list(owners))
        if not self._in_home:
            erased |= owners.keys() & (self._listed or {}).keys()
        elif self._in_home.exists():
            erased |= {each for each in owners if (self._in_home / each).exists()}
        return {owners[each] for each in erased}

    def mask(self, users: pl.Series, *, home_only: bool = False) -> pl.Series:
        """Whether each user of a column has been erased; with `home_only`, by the files alone."""
        members = () if home_only else self.database.members(ERASED)
        sizes = self._files(afresh=home_only)
        erased = {*members, *sizes}
        distinct = users.drop_nulls().unique().to_list() if erased else []
        if all(map(sizes.get, erased)):
            return users.is_in([user for user in distinct if _pseudonym(user) in erased])
        found = [user for user in distinct if erased.intersection(map(_pseudonym, spellings(user)))]
        return users.is_in(found)

    def count(self) -> int:
        return len({*self.database.members(ERASED), *self._files()})

    def catch_up(self) -> None:
        """Apply the erasures that the database missed, as one that is new or restored has.

        A server goes on without the storage, and waits for it only once. A run calls `count`.
        """
        try:
            files = {} if self._is_out_of_reach else self._files()
        except StorageError as error:
            _log.warning("Only the erasures that the online store has are known. %s", error)
            self._is_out_of_reach, files = True, {}
        if missed := files.keys() - {*self.database.members(ERASED)}:
            live = entry_table(self.database.members(LIVE_EVENTS))["user"]
            for users in chain([live], map(pl.Series, self.database.pages(USER_HISTORY))):
                self._delete(users.filter(self.mask(users)).unique().to_list())
            self.database.add(ERASED, missed)

    def _files(self, *, afresh: bool = False) -> dict[str, int]:
        """The size of each file, by its name."""
        if afresh or self._in_home or self._listed is None:
            sizes = self._folder.sizes().items()
            self._listed = {name: size for name, size in sizes if not name.startswith(".")}
        return self._listed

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
