"""The store as a whole: its place, its commits, and the files that it no longer needs."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from pydantic import ValidationError

from twotower_core.errors import TwotowerError
from twotower_core.runtime.executor import Executor, in_process
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold, try_hold
from twotower_features.store.files import commit_of
from twotower_features.store.manifest import FORMAT, Manifest, StoredTables
from twotower_features.store.update import without_users

MANIFEST, _SCRATCH = "manifest.json", "scratch"
_ABANDONED_AFTER_SECONDS = 2 * 24 * 3600


@dataclass
class EventStore:
    """Read and stage tables within `using`. It can always be made again from the user's tables."""

    spec: Spec
    settings: Settings
    storage: Storage
    executor: Executor = in_process
    _staged: list[int] = field(default_factory=list)
    _kept: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, spec: Spec, settings: Settings) -> Self:
        return cls(spec, settings, settings.storage("events", spec.slug))

    @contextmanager
    def using(self, *, to_commit: bool = False) -> Iterator[Self]:
        """A block in which no file is pruned. What it stages and does not keep is removed."""
        with (
            hold(self.spec, self.settings, "commit") if to_commit else nullcontext(),
            hold(self.spec, self.settings, "store", shared=True),
        ):
            vars(self).pop("committed", None)
            try:
                yield self
            finally:
                staged, self._staged = set(map(str, self._staged)), []
                with suppress(TwotowerError):  # Pruning will see to them.
                    names = self.storage.names() if staged else []
                    self.storage.remove(
                        n for n in names if commit_of(n) in staged and n not in self._kept
                    )

    @cached_property
    def committed(self) -> dict[str, StoredTables]:
        """The tables of the last commit, by `tables_key`, less any that are damaged."""
        names = set(self.storage.names())
        manifest = Manifest()
        if MANIFEST in names:
            with suppress(ValidationError):
                manifest = Manifest.model_validate_json(self.storage.read(MANIFEST))
        if manifest.format != FORMAT:
            return {}
        return {key: tables for key, tables in manifest.tables.items() if tables.files <= names}

    def new_commit(self, after: StoredTables) -> int:
        """A number for the files of a commit, above any before even if the clock was set back."""
        last = max([0, *after.commits, *self._staged])
        self._staged.append(max(time.time_ns() // 1000, last + 1))
        return self._staged[-1]

    def keep(self, tables: StoredTables) -> None:
        """Leave some staged tables for later steps, which must name them to `prune`."""
        self._kept |= tables.files

    def commit(self, tables: Mapping[str, StoredTables]) -> None:
        """Make these all the tables that the store has."""
        for each in tables.values():
            self.keep(each)
        if tables != self.committed:
            self.storage.write(MANIFEST, Manifest(tables=dict(tables)).model_dump_json().encode())
            self.committed = dict(tables)

    def scratch(self, name: str, since: float | None = None) -> Storage:
        """A place that a cluster can reach, which is pruned two days after now or after `since`."""
        return self.storage / _SCRATCH / f"{since or time.time():.0f}-{name}"

    def prune(self, in_use: Iterable[StoredTables]) -> None:
        """Remove the files that neither the last commit nor a run needs, unless any is in use."""
        with try_hold(self.spec, self.settings, "store") as is_held:
            if is_held:
                self._remove_all_but(in_use, time.time() - _ABANDONED_AFTER_SECONDS)

    def erase(self, users: Sequence[str], erasures: tuple[int, int]) -> None:
        """Remove all of some users' rows. `erasures` is their number before this one, and now."""
        with hold(self.spec, self.settings, "commit"), hold(self.spec, self.settings, "store"):
            vars(self).pop("committed", None)
            purged = {}
            for key, tables in self.committed.items():
                purged[key] = without_users(tables, users, self.storage, self.new_commit(tables))
                if tables.erasures == erasures[0]:
                    purged[key] = purged[key].model_copy(update={"erasures": erasures[1]})
            self.commit(purged)
            self._remove_all_but((), float("inf"))

    def _remove_all_but(self, in_use: Iterable[StoredTables], scratch_since: float) -> None:
        vars(self).pop("committed", None)
        needed = {MANIFEST}.union(*(each.files for each in (*self.committed.values(), *in_use)))
        names = self.storage.names()
        scratch = {name.split("/")[1] for name in names if name.startswith(f"{_SCRATCH}/")}
        for folder in (each for each in scratch if int(commit_of(each)) < scratch_since):
            (self.storage / _SCRATCH / folder).clear()
        self.storage.remove(name for name in names if name not in needed and "/" not in name)
