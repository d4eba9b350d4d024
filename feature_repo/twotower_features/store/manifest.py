"""What the store holds at one commit."""

from pydantic import BaseModel

from twotower_features.store.catalogue import StoredCatalogue
from twotower_features.store.table import StoredTable

FORMAT = 1
_COMMITS_KEPT = 1000


class StoredTables(BaseModel, frozen=True):
    """The tables as one signature reads them."""

    commits: tuple[int, ...] = ()  # Since any of these, the users who changed can be told.
    events: StoredTable = StoredTable()
    users: StoredTable | None = None
    catalogue: StoredCatalogue | None = None
    erasures: int = 0  # How many erasures, and which retractions, the rows have followed.
    retractions: str = ""

    @property
    def files(self) -> set[str]:
        names = {*self.events.files, *(self.users.files if self.users else ())}
        return names | (
            {self.catalogue.items, self.catalogue.left_out} if self.catalogue else set()
        )

    def commits_with(self, commit: int) -> tuple[int, ...]:
        return (*self.commits, commit)[-_COMMITS_KEPT:]


class Manifest(BaseModel, frozen=True):
    """Writing this is the commit: a file that it does not name is no part of the store."""

    format: int = FORMAT
    tables: dict[str, StoredTables] = {}  # By `Signature.tables_key`.
