"""New rows on their way to their shards. A chunk is in order of user, so a shard reads one run."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from twotower_core.runtime.storage import Storage
from twotower_features.store.files import new_name
from twotower_features.user_ranges import UserRange


@dataclass(frozen=True)
class Spill:
    """A chunk of rows, in batches of a fixed size."""

    marks: pl.Series  # The first user of each batch, and then the very last.
    rows: pl.DataFrame | str  # Or the name of their Arrow file.

    def of(self, users: UserRange) -> Run:
        """The batches that may have some users' rows."""
        first, last = 0, max(len(self.marks) - 1, 0)
        if users.low is not None:
            first = max(self.marks.search_sorted(users.low, "left") - 1, 0)
        if users.high is not None:
            last = min(self.marks.search_sorted(users.high, "left"), last)
        if isinstance(self.rows, str):
            return Run(self.rows, range(first, last))
        return Run(self.rows.filter(users.holds()), range(first, last))


@dataclass(frozen=True)
class Run:
    rows: pl.DataFrame | str
    batches: range

    def read(self, storage: Storage, users: UserRange) -> pl.DataFrame:
        if not isinstance(self.rows, str):
            return self.rows
        with storage.open(self.rows) as file:
            reader = pa.ipc.open_file(file)
            batches = pa.Table.from_batches(map(reader.get_batch, self.batches), reader.schema)
        return pl.DataFrame(batches).filter(users.holds())


def spill(
    chunks: Iterable[pl.DataFrame], storage: Storage, commit: int, batch_rows: int, held: int
) -> list[Spill]:
    """Write the chunks to files. Up to `held` rows in all stay in memory."""
    spills = []
    for chunk in chunks:
        marks = pl.concat([chunk["user"].gather_every(batch_rows), chunk["user"].tail(1)])
        marks = pl.Series(marks.to_list(), dtype=pl.String)  # A copy lets the chunk's text go.
        if (held := held - len(chunk)) >= 0 or chunk.is_empty():
            spills.append(Spill(marks, chunk))
            continue
        content, name = io.BytesIO(), new_name(commit, "arrow")
        table = chunk.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        with pa.ipc.new_file(content, table.schema) as writer:
            writer.write_table(table, max_chunksize=batch_rows)
        storage.write(name, content.getbuffer(), durable=False)
        spills.append(Spill(marks, name))
    return spills
