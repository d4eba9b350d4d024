"""A server's connection to an index's collection, kept up by a thread of its own."""

import logging
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from twotower_core.arrays import Floats, Ints
from twotower_core.errors import TwotowerError
from twotower_serving.index.index import Index
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus.layout import Layout

if TYPE_CHECKING:
    from twotower_serving.index.milvus.client import Milvus

_SEARCH_SECONDS, _SECONDS_A_ROW = 2, 1e-5  # Milvus Lite visits each row in Python.
_RETRY_SECONDS, _LOAD_SECONDS, _CLOSE_SECONDS = 2, 5, 15

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collection:
    """A searchable collection."""

    milvus: Milvus
    name: str
    lists: Lists
    layout: Layout

    def search(self, numbers: Ints, vector: Floats, limit: int) -> tuple[Ints, Floats]:
        """The rows of some lists that have the largest inner products, and those products."""
        size = self.lists.cells.count(numbers)
        limit, patience = min(limit, size), _SEARCH_SECONDS + size * _SECONDS_A_ROW
        rows, products = self.milvus.search(
            self.name, self.layout, numbers, vector, limit, patience
        )
        expected = {*numbers.tolist()}.issuperset(self.lists.list_of[rows].tolist())
        if len(rows) < limit or not expected:
            raise TwotowerError(f"Milvus's collection {self.name} lacks some of its index's rows.")
        return rows, products


class MilvusLink:
    """Connects, and reconnects after any failure. It never creates a collection.

    Opening one waits for the first attempt, though not for long if Milvus is slow to load.
    """

    def __init__(self, index: Index) -> None:
        self.collection: Collection | None = None
        self.neighbours: Lists | None = None
        self.is_awaited = False  # The pipeline has not built the index yet, which is no fault.
        self._index, self._complaint = index, ""
        self._closed = self._is_loading = False
        self._reached, self._tried, self._interrupted = (threading.Event() for _ in range(3))
        self._keeper = threading.Thread(target=self._stay_connected, daemon=True)
        self._keeper.start()
        self._reached.wait()
        if not self._tried.wait(_LOAD_SECONDS):
            self._complain(f"Milvus has not loaded the collection {index.name} yet.")

    def fail(self, collection: Collection, error: Exception) -> None:
        """Stop using a collection until a new connection has been made."""
        if self.collection is collection:
            self.collection = None
            self._complain(str(error))
            self._interrupted.set()

    def close(self) -> None:
        """Disconnect. A load that Milvus is still working on is not waited for."""
        self._closed = True
        self._interrupted.set()
        if not self._is_loading:
            self._keeper.join(_CLOSE_SECONDS)

    def _stay_connected(self) -> None:
        while not self._closed:
            with ExitStack() as connection:
                try:
                    self.collection = self._connect(connection)
                except Exception as error:  # Whatever it is, memory can answer meanwhile.
                    self._complain(str(error))
                if self.collection and self._complaint:
                    self._complaint = ""
                    _log.info("Searching through Milvus.")
                self._tried.set()
                self._reached.set()
                self._interrupted.wait(None if self.collection else _RETRY_SECONDS)
                self._interrupted.clear()
                self.collection = None

    def _connect(self, connection: ExitStack) -> Collection | None:
        index = self._index
        if (layout := index.layout()) is None:
            self.is_awaited = True
            self._complain(f"The next refresh builds the collection {index.name}.", logging.INFO)
            return None
        from twotower_serving.index.milvus.client import Milvus

        try:
            self.neighbours = self.neighbours or index.neighbours()
            milvus = connection.enter_context(Milvus.connect(index.settings))
            self._reached.set()
            collection = Collection(milvus, index.name, index.lists(), layout)
            self._is_loading = True
            if not milvus.has(index.name):
                raise TwotowerError(
                    f"Milvus has no collection {index.name}. Run `twotower refresh`."
                )
            milvus.load(index.name)
            return collection
        finally:
            self.is_awaited = self._is_loading = False

    def _complain(self, complaint: str, level: int = logging.WARNING) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            _log.log(level, "Searching in memory. %s", complaint)
