"""What is remembered of the files that a table was read from, so that none is read twice."""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import PurePosixPath

import polars as pl
from pydantic import BaseModel

from twotower_core.data.clock import SECOND
from twotower_core.spec.tables import Source
from twotower_features.ingest.new_rows import Bookmark
from twotower_features.ingest.rejects import FILE, Count, Notes, SetAside, summed
from twotower_features.ingest.sources.variables import expand
from twotower_features.time_precision import Precision

_WARNINGS_SHOWN = 30  # Of those that cite a file, which each of a thousand files may have.


class Times(BaseModel, frozen=True):
    """The times of some sound events, erased users' among them."""

    first: int | None  # Both are None if no event's kind has a weight.
    last: int | None
    last_of_any_kind: int
    precision: int

    @classmethod
    def of(cls, events: pl.DataFrame, zone: str) -> Times:
        time = pl.col("time").dt.epoch("us")
        weighted = time.filter(pl.col("kind").is_not_null())
        ends = events.select(first=weighted.min(), last=weighted.max(), last_of_any_kind=time.max())
        return cls(**ends.row(0, named=True), precision=Precision.of(events["time"], zone).unit)

    @classmethod
    def joined(cls, parts: Iterable[Times | None]) -> Times | None:
        if not (known := [part for part in parts if part]):
            return None
        return cls(
            first=min((part.first for part in known if part.first), default=None),
            last=max((part.last for part in known if part.last), default=None),
            last_of_any_kind=max(part.last_of_any_kind for part in known),
            precision=min(part.precision for part in known),
        )


class SourceFile(BaseModel):
    """A file, an archive of files, a Delta table or a database."""

    version: str | None  # None if it cannot tell that it has changed.
    origins: dict[str, int] = {}  # The numbers by which stored rows name it, or its members.
    rows: int = 0  # The sound ones.
    erased: int = 0  # Those of them that were erased users'.
    notes: Notes = Notes()
    times: Times | None = None
    due: int | None = None  # When a row that was too far in the future no longer is.
    bookmark: Bookmark | None = None


class SourceFiles(BaseModel):
    files: dict[str, SourceFile] = {}  # By name.
    recipe: str = ""  # See `recipe_of`.
    origins_given: int = 0
    has_continuations: bool = False  # Some rows continue the row above.
    notes: Notes = Notes()  # On the table as a whole, and on those joined to it.
    joined: dict[str, str] = {}  # The path that each column which is joined comes from.

    @property
    def origins(self) -> dict[str, int]:
        return {name: at for file in self.files.values() for name, at in file.origins.items()}

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files.values())

    @property
    def erased(self) -> int:
        return sum(file.erased for file in self.files.values())

    @property
    def times(self) -> Times | None:
        return Times.joined(file.times for file in self.files.values())

    @property
    def set_aside(self) -> list[Count]:
        notes = [self.notes, *(file.notes for file in self.files.values())]
        return summed(count for each in notes for count in each.set_aside)

    @property
    def warnings(self) -> list[str]:
        cited = [warning for file in self.files.values() for warning in file.notes.warnings]
        return [*cited[-_WARNINGS_SHOWN:], *self.notes.warnings]

    def precision(self, zone: str) -> Precision:
        times = self.times
        return Precision(times.precision if times else SECOND, zone)

    def file_of(self, origin: str) -> SourceFile:
        """The record of a file, or of the archive that it is in. One that just came gets one."""
        names = (origin, *map(str, PurePosixPath(origin).parents))
        known = next((name for name in names if name in self.files), origin)
        return self.files.setdefault(known, SourceFile(version=None))

    def note_set_aside(self, entry: SetAside) -> None:
        """Count some rows against their files. The first file has the example of a fault."""
        by_origin = entry.rows.group_by(FILE, maintain_order=True).len()
        for at, (origin, rows) in enumerate(by_origin.rows()):
            fault, notes = entry.fault and ("" if at else entry.fault), self.file_of(origin).notes
            count = Count(table=entry.table, reason=entry.reason, rows=rows, fault=fault)
            notes.set_aside = summed([*notes.set_aside, count])

    def note_warnings(self, warnings: Iterable[str]) -> list[str]:
        """Give each file the warnings that cite it, and return those about the whole table."""
        general, origins = [], self.origins
        for warning in dict.fromkeys(warnings):
            if origin := next((name for name in origins if f"{name} row " in warning), None):
                notes = self.file_of(origin).notes
                notes.warnings = [*notes.warnings, warning][-_WARNINGS_SHOWN:]
            else:
                general.append(warning)
        return general


def recipe_of(source: Source, *settings: object) -> str:
    """A digest of all that decides how a source's rows are read."""
    parts = [version("twotower"), source.model_dump(mode="json"), expand(source.path), settings]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
