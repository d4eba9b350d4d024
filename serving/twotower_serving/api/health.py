"""What a worker is doing without just now. Finding out calls no service."""

from dataclasses import dataclass

from twotower_serving.api.reads import Reads
from twotower_serving.api.writes import Writes
from twotower_serving.retrieval.reloader import ReleaseReloader
from twotower_serving.retrieval.responses import Fault


@dataclass(frozen=True)
class Health:
    reloader: ReleaseReloader
    reads: Reads
    writes: Writes

    def faults(self) -> list[Fault]:
        loaded = self.reloader.loaded
        working: dict[Fault, bool] = {
            "features": self.reloader.features.working,
            "writes": self.writes.working,
            "feast": not loaded or not loaded.feast or loaded.feast.working,
            "milvus": not loaded or loaded.search.working,
        }
        return [*(fault for fault, works in working.items() if not works), *self.reloader.faults]
