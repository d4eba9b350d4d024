"""The signature: the part of a spec that a trained model depends on, and that a release stores.

It has the model's settings, the features with their columns and kinds, the kinds of event and the
time zone. It has no paths and no schedules.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from twotower_core.normalization import normalize_label
from twotower_core.spec.learning import Model
from twotower_core.strict import StrictModel

KindName = Literal["category", "number", "tags", "text"]


class Location(StrictModel):
    lat: str
    """The column of latitudes, in degrees."""
    lon: str
    """The column of longitudes, in degrees."""


class Kinds(StrictModel):
    column: str
    """The column that says what kind of event a row is."""
    weights: dict[str, NonNegativeFloat] = Field(min_length=1)
    """How much each kind counts."""


class FeastInputs(StrictModel):
    """What the model reads from the company's own Feast repository."""

    key: str
    """The entity's join key, whose values are the ids in the events."""
    features: dict[str, KindName] = Field(min_length=1)
    """Features for the model, as `view:feature`, each with its kind."""

    @field_validator("features")
    @classmethod
    def _references(cls, features: dict[str, KindName]) -> dict[str, KindName]:
        for name in features:
            if not re.fullmatch("[^:]+:[^:]+", name):
                raise ValueError(f"`{name}` should name a view and its feature, as `view:feature`")
        return features


class Inputs(StrictModel):
    """What the model reads from one table."""

    prefix: ClassVar[str]

    features: dict[str, KindName] = Field(default_factory=dict)
    """Columns for the model, each with its kind."""

    @property
    def feature_columns(self) -> dict[str, KindName]:
        """The features under the names they have in a `Dataset`, such as `item.cuisine`."""
        return self._prefixed(self.features)

    def _prefixed(self, features: Mapping[str, KindName]) -> dict[str, KindName]:
        return {f"{self.prefix}.{name}": kind for name, kind in features.items()}


class EventInputs(Inputs):
    prefix = "context"

    location: Location | None = None
    """Where the user was."""
    kind: Kinds | None = None
    """Clicks, orders and the like."""
    query: str | None = None
    """The column of search text."""

    @property
    def weights(self) -> dict[str, float]:
        return self.kind.weights if self.kind else {"order": 1.0}

    @property
    def default_kind(self) -> str:
        """The kind of an event that names none: the one that counts most."""
        return max(self.weights, key=self.weights.__getitem__)

    def kind_named(self, name: str) -> str | None:
        """The kind that a name stands for in any spelling or case, or None if there is none."""
        if name in self.weights:
            return name
        return next((kind for kind in self.weights if _folded(kind) == _folded(name)), None)


class EntityInputs(Inputs):
    """What the model reads of items or of users: from their table, and from Feast."""

    # Left out of dumps when unset: stored homes hold digests of signatures that lack the key.
    feast: FeastInputs | None = Field(None, exclude_if=lambda feast: feast is None)

    @property
    def feast_columns(self) -> dict[str, KindName]:
        """The Feast features under their names as inputs, such as `user.stats:orders_30d`."""
        return self._prefixed(self.feast.features) if self.feast else {}

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for name in self.feast.features if self.feast else ():
            if name in self.features:
                raise ValueError(f"`{name}` is in both `features` and `feast.features`")
        return self


class ItemInputs(EntityInputs):
    prefix = "item"

    location: Location | None = None
    """Where the item is."""


class UserInputs(EntityInputs):
    prefix = "user"


class Signature(StrictModel):
    timezone: str
    model: Model
    events: EventInputs
    items: ItemInputs
    users: UserInputs

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Self:
        """The signature within a dumped spec, whatever other keys that has."""
        tables: dict[str, type[Inputs]] = {
            "events": EventInputs,
            "items": ItemInputs,
            "users": UserInputs,
        }
        inputs = {table: _keys_of(section, spec[table] or {}) for table, section in tables.items()}
        for keys in inputs.values():
            if keys.get("feast"):
                keys["feast"] = _keys_of(FeastInputs, keys["feast"])
        return cls.model_validate({"timezone": spec["timezone"], "model": spec["model"], **inputs})

    @property
    def feature_columns(self) -> dict[str, KindName]:
        """The features of all tables, under the names they have in a `Dataset`."""
        tables = self.items, self.users, self.events
        return {name: kind for table in tables for name, kind in table.feature_columns.items()}

    @property
    def feast_columns(self) -> dict[str, KindName]:
        """The features from the company's Feast repository, of items and of users."""
        return self.items.feast_columns | self.users.feast_columns

    @property
    def tables_key(self) -> str:
        """A digest of all but the model's settings: what decides how the tables are read."""
        # Of kinds with equal weights, their order decides the default.
        parts = [self.model_dump(exclude={"model"}), self.events.default_kind]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def _keys_of(section: type[StrictModel], content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: content[key] for key in section.model_fields if key in content}


def _folded(kind: str) -> str:
    return (normalize_label(kind) or "").casefold()
