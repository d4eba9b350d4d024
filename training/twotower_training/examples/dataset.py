"""Everything that training reads: a folder that every worker has, and blocks that only one fetches.

Sessions are cut by time into periods. All of a period's sessions see the popularity of the days
before it began, so none sees the future, and the model learns to live with stale counts. They see
items' Feast features as of that moment too, since a batch shares one vector for each item.

Each shard of users writes a part for each period and worker. A block is a worker's parts from
enough shards to fill its memory: users from everywhere, whom it then orders by place.
"""

from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.geo.cells import spatial_order
from twotower_core.model.vocabulary import Encoded
from twotower_core.release import Release
from twotower_core.runtime.storage import Storage
from twotower_core.spec.learning import Training
from twotower_training import distributed
from twotower_training.examples.blocks import Block

BLOCK_SESSIONS, BLOCK_EVENTS = 300_000, 4_000_000  # About the most that a block has.
PARTS = "parts"  # Their folder, unless they are elsewhere.

_BLOCKS_HELD = 2  # The one that is learned from, and the one that decides when to stop.


class Part(NamedTuple):
    """The file of a `Block` with some of one shard's sessions."""

    period: int
    shard: int
    worker: int
    sessions: int
    events: int

    @property
    def name(self) -> str:
        return f"{self.period}-{self.shard}-{self.worker}.safetensors"


@dataclass(frozen=True)
class BlockPlan:
    period: int
    parts: tuple[Part, ...]  # This worker's.
    sessions: tuple[int, ...]  # How many each worker has.


@dataclass(frozen=True)
class Timeline:
    times: Ints  # [periods + 1]: when each begins. The split is among them, and the log's end last.
    split: Ints  # One number: the first period from the split on.
    popularity: Floats  # [periods, items, columns]
    sampling: Floats  # [periods, items + 1]: running totals of the items' weights as negatives.
    first_chosen: Ints  # For the table's first rows, which are items' ids: the first event's time.


@dataclass(frozen=True)
class Examples:
    start: Release  # Untrained, or warm.
    settings: Training
    catalogue: Catalogue
    items: Encoded  # One for each item, or with Feast features each of its distinct versions.
    item_version: Ints | None  # With those, [periods, items]: each item's row among them.
    timeline: Timeline
    blocks: list[BlockPlan]  # In order of period.
    storage: Storage
    _held: dict[BlockPlan, Block] = field(default_factory=dict)  # The last used is last.

    @classmethod
    def load(cls, folder: Path, parts: Storage | None = None) -> Self:
        def read(name: str) -> dict[str, Any]:
            paths = (folder / name).glob("*.npy")
            return {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in paths}

        start = Release.load(folder / "start")
        items = pl.read_parquet(folder / "items.parquet", glob=False)
        versions = folder / "item_version.npy"
        return cls(
            start=start,
            settings=read_settings(folder),
            catalogue=start.inputs.catalogue(Catalogue.of(items, start.signature.timezone)),
            items=Encoded(**read("items")),
            item_version=np.load(versions, mmap_mode="r") if versions.exists() else None,
            timeline=Timeline(**read("timeline")),
            blocks=_plan_blocks(read_parts(folder)),
            storage=parts or Storage(str(folder / PARTS)),
        )

    def items_in(self, period: int, rows: Ints) -> Encoded:
        """The features of some catalogue rows, as a period's sessions see them."""
        versions = self.item_version
        return self.items.take(rows if versions is None else versions[period].take(rows))

    def block(self, plan: BlockPlan) -> Block:
        """This worker's sessions of a block, by shelf and place so that neighbours are adjacent."""
        if (block := self._held.pop(plan, None)) is None:
            for unused in list(self._held)[: 1 - _BLOCKS_HELD]:
                del self._held[unused]
            block = self._fetch(plan)
        self._held[plan] = block
        return block

    def _fetch(self, plan: BlockPlan) -> Block:
        block = Block.joined([Block.from_bytes(self.storage.read(p.name)) for p in plan.parts])
        random = np.random.default_rng([self.settings.seed, *plan.parts[0][:3]])
        requests, rows = block.sessions.requests, random.permutation(len(block.sessions))
        if self.start.ablation.spatial_batches:
            rows = rows[spatial_order(requests.points[rows])[0]]
            rows = rows[requests.group[rows].argsort(kind="stable")]
        return block.reordered(rows)


def read_settings(folder: Path) -> Training:
    return Training.model_validate_json((folder / "training.json").read_bytes())


def read_parts(folder: Path) -> list[Part]:
    return [Part(*row) for row in np.load(folder / "parts.npy").tolist()]


def _plan_blocks(parts: list[Part]) -> list[BlockPlan]:
    """Shards are dealt to a period's blocks in turn, since neighbouring ids may be alike."""
    workers, plans = distributed.count(), []
    for period in sorted({part.period for part in parts}):
        own = [part for part in parts if part.period == period]
        shards = {shard: at for at, shard in enumerate(sorted({part.shard for part in own}))}
        fills = max(
            sum(part.sessions for part in own) / BLOCK_SESSIONS,
            sum(part.events for part in own) / BLOCK_EVENTS,
        )
        count = min(ceil(fills / workers), len(shards))
        for number in range(count):
            block = [part for part in own if shards[part.shard] % count == number]
            shares = [[p for p in block if p.worker % workers == at] for at in range(workers)]
            sessions = tuple(sum(part.sessions for part in share) for share in shares)
            plans.append(BlockPlan(period, tuple(shares[distributed.rank()]), sessions))
    return plans
