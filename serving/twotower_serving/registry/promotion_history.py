"""The history of the `champion` alias, which MLflow does not keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from twotower_features.locks import hold
from twotower_serving.registry.versions import CHAMPION, Registry

PromotedBy = Literal["gate", "promote", "rollback", "mlflow"]


class Promotion(BaseModel):
    time: datetime
    version: str
    by: PromotedBy
    finished: bool = True  # False from before the alias moves until its mover has done all.


_FILE = "promotions.json"
_HISTORY = TypeAdapter(list[Promotion])


@dataclass(frozen=True)
class Promotions:
    """The moves of the alias. Each is written down before it is made, so a kill loses none."""

    registry: Registry
    history: list[Promotion]  # Oldest first.

    @property
    def held(self) -> bool:
        """Whether the gate must wait for a person, because the last move was a rollback."""
        return bool(self.history) and self.history[-1].by == "rollback"

    @property
    def unfinished_rollback(self) -> str | None:
        """The version of a rollback that moved the alias and was then interrupted."""
        return self.history[-1].version if self.held and not self.history[-1].finished else None

    @property
    def previous(self) -> str | None:
        """Where a rollback goes. Each undoes one more promotion, and skips deleted versions."""
        standing: list[str] = []
        for move in self.history:
            if move.by == "rollback" and move.version in standing[:-1]:
                standing.pop()
                while standing[-1] != move.version:
                    standing.pop()
            elif standing[-1:] != [move.version]:
                standing.append(move.version)
        earlier = (version for version in reversed(standing) if version != standing[-1])
        return next(filter(self.registry.exists, earlier), None)

    @property
    def kept_versions(self) -> list[str]:
        """The versions to keep ready to serve: the champion, other aliases', and the previous."""
        aliases = self.registry.aliases()
        versions = [aliases.get(CHAMPION), *aliases.values(), self.previous]
        return list(dict.fromkeys(filter(None, versions)))

    def move(self, version: str, by: PromotedBy) -> None:
        """Point the alias at a version. Call `finish` once all that goes with it is done."""
        self.note(version, by, finished=False)
        self.registry.point(CHAMPION, version)

    def finish(self, version: str) -> None:
        if self.history[-1].version == version:
            self.history[-1].finished = True
            self.save()

    def note(self, version: str, by: PromotedBy, *, finished: bool) -> None:
        move = Promotion(time=datetime.now(UTC), version=version, by=by, finished=finished)
        self.history.append(move)
        self.save()

    def save(self) -> None:
        state = self.registry.settings.state(self.registry.spec)
        state.write(_FILE, _HISTORY.dump_json(self.history, indent=1))


@contextmanager
def promotions(registry: Registry) -> Iterator[Promotions]:
    """The history, locked against other movers, and brought into line with MLflow's alias."""
    spec, settings = registry.spec, registry.settings
    with hold(spec, settings, "promotions", despite_outage=True):  # A rollback must not wait.
        stored = settings.state(spec).read_if_exists(_FILE)
        history = [] if stored is None else _HISTORY.validate_json(stored)
        known, champion = Promotions(registry, history), registry.resolve(CHAMPION)
        if history and not history[-1].finished and history[-1].version != champion:
            before = history[-2].version if len(history) > 1 else None
            if champion in (before, None):  # Its mover died before the alias moved.
                history.pop()
                known.save()
        if champion and not (history and history[-1].version == champion):
            known.note(champion, "mlflow", finished=True)
        yield known
