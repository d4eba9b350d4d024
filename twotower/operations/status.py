"""What is live, how fresh it is, and how it got there."""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from twotower_features.materialization.materialize import materialized_through
from twotower_features.views import repo_folder
from twotower_serving.index import snapshots
from twotower_serving.registry.promotion_history import Promotion, promotions
from twotower_serving.registry.versions import Registry


class AliasStatus(BaseModel):
    version: str
    registered: datetime
    trained_through: datetime
    gate: str | None  # The gate's outcome.


class Status(BaseModel):
    name: str
    aliases: dict[str, AliasStatus]
    held: bool  # Whether a rollback is holding automatic promotion.
    features_as_of: datetime | None
    catalogue_as_of: datetime | None
    promotions: list[Promotion]
    home: Path
    feast_repo: Path


def status_of(registry: Registry) -> Status:
    spec, settings = registry.spec, registry.settings
    versions = {alias: registry.version(number) for alias, number in registry.aliases().items()}
    with promotions(registry) as history:
        return Status(
            name=spec.name,
            aliases={
                alias: AliasStatus(
                    version=version.number,
                    registered=version.created,
                    trained_through=version.trained_through,
                    gate=version.tags.get("gate"),
                )
                for alias, version in versions.items()
            },
            held=history.held,
            features_as_of=materialized_through(spec, settings),
            catalogue_as_of=snapshots.current_as_of(spec, settings),
            promotions=history.history,
            home=settings.home,
            feast_repo=repo_folder(spec, settings),
        )
