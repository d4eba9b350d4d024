"""How an index's lists lie in a collection.

Milvus Lite visits every row of the partitions that a search names, so it has one for each list. A
server is slow to load many partitions and quick to filter, so it has few, and a column of lists.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from twotower_core.arrays import Floats, Ints
from twotower_serving.index.lists import Lists

ROW, LIST, VECTOR = "row", "list", "vector"

_PARTITIONS_ON_A_SERVER = 16
_ROWS_AT_ONCE = 200_000


class Layout(BaseModel, frozen=True):
    lists_in_a_partition: int = 1

    @staticmethod
    def suiting(lists: Lists, *, lite: bool) -> Layout:
        return Layout(lists_in_a_partition=1 if lite else -(-len(lists) // _PARTITIONS_ON_A_SERVER))

    @property
    def is_filtered(self) -> bool:
        """Whether a search needs the column of lists."""
        return self.lists_in_a_partition > 1

    def partitions(self, numbers: Ints) -> list[str]:
        """The partitions that hold some lists."""
        return [f"p{each}" for each in sorted({*(numbers // self.lists_in_a_partition).tolist()})]

    def filter(self, numbers: Ints) -> str:
        """The expression that keeps a search of those partitions to these lists."""
        return f"{LIST} in {numbers.tolist()}" if self.is_filtered else ""

    def batches(self, lists: Lists, vectors: Floats) -> Iterator[tuple[str, pa.Table]]:
        """The collection's rows, some at a time, each time with their partition."""
        offsets = lists.cells.offsets
        starts = offsets[: -1 : self.lists_in_a_partition]
        for partition_rows in np.split(lists.order, starts[1:]):
            (partition,) = self.partitions(lists.list_of[partition_rows[:1]])
            for start in range(0, len(partition_rows), _ROWS_AT_ONCE):
                rows = partition_rows[start : start + _ROWS_AT_ONCE].astype(np.int64)
                column = pa.FixedSizeListArray.from_arrays(vectors[rows].ravel(), vectors.shape[1])
                numbers = {LIST: lists.list_of[rows]} if self.is_filtered else {}
                yield partition, pa.table({ROW: rows, VECTOR: column, **numbers})
