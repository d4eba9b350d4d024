"""Completing an index: storing its vectors and lists, and filling its collection."""

from twotower_core.data.clock import to_micros
from twotower_core.data.market import ShardedMarket
from twotower_core.release import Release
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold
from twotower_serving.index.effort import feed_lists, neighbour_lists
from twotower_serving.index.folders import COMPLETE, RETIRED, build_lock
from twotower_serving.index.index import LISTS, NEIGHBOURS, VECTORS, Index, open_index
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.snapshots import Snapshot


def build_index(
    spec: Spec,
    settings: Settings,
    version: str,
    release: Release,
    snapshot: Snapshot | None = None,
    market: ShardedMarket | None = None,
    progress: Progress = unwatched,
) -> Index:
    """Build what `open_index` opens, or whatever part of it the storage or Milvus lacks.

    The search effort is set on `market`'s requests. Servers use no part until all is complete.
    """
    with hold(spec, settings, build_lock(version), despite_outage=True):
        index = open_index(spec, settings, version, release, snapshot)
        with index.hold(), Milvus.connect(settings) as milvus:
            index.storage.remove([RETIRED])
            (index.storage / VECTORS).put_folder(index.folder / VECTORS)
            if (known := index.layout()) is None:
                _store_lists(index, market)
            layout = milvus.layout_for(lists := index.lists())
            if known != layout or not milvus.has(index.name):
                # Any that is there is from an interrupted build, or from before a move of Milvus.
                milvus.drop(index.name)
                milvus.create(index.name, index.items.vectors, lists, layout, progress)
            milvus.load(index.name)
            if known != layout:
                index.storage.write(COMPLETE, layout.model_dump_json().encode())
    return index


def _store_lists(index: Index, market: ShardedMarket | None) -> None:
    catalogue, time = index.catalogue, to_micros(index.snapshot.as_of)
    index.storage.write(LISTS, feed_lists(index.release, catalogue, index.items, market).to_bytes())
    if neighbours := neighbour_lists(catalogue, index.cosine, time):
        index.storage.write(NEIGHBOURS, neighbours.to_bytes())
