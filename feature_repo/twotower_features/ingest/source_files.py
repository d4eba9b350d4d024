"""What is remembered of the files that a table was read from, so that none is read twice."""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import version

from pydantic import BaseModel

from twotower_core.spec.tables import Source
from twotower_features.ingest.new_rows import Bookmark
from twotower_features.ingest.rejects import Count, Notes, summed
from twotower_features.ingest.sources.variables import expand

_WARNINGS_SHOWN = 30  # Of those that cite a file, which each of a thousand files may have.


class Times(BaseModel, frozen=True):
    """The times of some sound events, erased users' among them."""

    first: int | None  # Both are None if no event's kind has a weight.
    last: int | None
    last_of_any_kind: int
    precision: int

    @classmethod
    def joined(cls, parts: Iterable["Times | None"]) -> "Times | None":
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


def recipe_of(source: Source, *settings: object) -> str:
    """A digest of all that decides how a source's rows are read."""
    parts = [version("twotower"), source.model_dump(mode="json"), expand(source.path), settings]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
