"""The history of the `champion` alias, which MLflow does not keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from twotower_core.runtime.files import write_text
from twotower_core.runtime.locks import lock
from twotower_serving.registry.versions import CHAMPION, Registry

PromotedBy = Literal["gate", "promote", "rollback", "mlflow"]


class Promotion(BaseModel):
    time: datetime
    version: str
    by: PromotedBy


_HISTORY = TypeAdapter(list[Promotion])


@dataclass(frozen=True)
class Promotions:
    registry: Registry
    history: list[Promotion]  # Oldest first.

    @property
    def held(self) -> bool:
        """Whether the gate must wait for a person, because the last move was a rollback."""
        return bool(self.history) and self.history[-1].by == "rollback"

    @property
    def previous(self) -> str | None:
        """Where a rollback goes. Each one undoes one more promotion."""
        standing: list[str] = []
        for move in self.history:
            if move.by == "rollback":
                standing.pop()
            elif standing[-1:] != [move.version]:
                standing.append(move.version)
        return standing[-2] if len(standing) > 1 else None

    def move(self, version: str, by: PromotedBy) -> None:
        if by != "mlflow":
            self.registry.point(CHAMPION, version)
        self.history.append(Promotion(time=datetime.now(UTC), version=version, by=by))
        write_text(_file(self.registry), _HISTORY.dump_json(self.history, indent=1).decode())


@contextmanager
def promotions(registry: Registry) -> Iterator[Promotions]:
    """The history, locked against other movers, with any move made in MLflow itself added."""
    file = _file(registry)
    with lock(file.with_suffix(".lock")):
        known = Promotions(
            registry, _HISTORY.validate_json(file.read_bytes()) if file.exists() else []
        )
        champion = registry.resolve(CHAMPION)
        if champion and not (known.history and known.history[-1].version == champion):
            known.move(champion, "mlflow")
        yield known


def _file(registry: Registry) -> Path:
    return registry.settings.state(registry.spec) / "promotions.json"
