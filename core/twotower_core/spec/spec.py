"""The whole spec, and how it is read from YAML."""

from pathlib import Path
from typing import Any, Self
from zoneinfo import available_timezones

import yaml
from pydantic import Field, PrivateAttr, ValidationError, field_validator

from twotower_core.errors import InputError, suggestion
from twotower_core.spec.learning import Model, Training
from twotower_core.spec.operations import EvaluationSettings, Gate, Schedule, Serving
from twotower_core.spec.signature import KindName, Signature
from twotower_core.spec.tables import Events, FeastSource, Items, Source, Users
from twotower_core.strict import StrictModel, sentence


class Spec(StrictModel):
    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=60)
    """The name of the registered model, the Feast project and the DAGs."""
    timezone: str = "UTC"
    """The zone of times written without one, and local time where there are no coordinates."""
    events: Events
    items: Items | None = None
    users: Users | None = None
    model: Model = Model()
    training: Training = Training()
    evaluation: EvaluationSettings = EvaluationSettings()
    gate: Gate = Gate()
    serving: Serving = Serving()
    schedule: Schedule = Schedule()

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (zones := available_timezones()):
            raise ValueError(f"`{zone}` is not an IANA time zone.{suggestion(zone, zones)}")
        return zone

    @property
    def folder(self) -> Path:
        """The folder that the spec's paths are relative to."""
        return self._folder

    @property
    def slug(self) -> str:
        """The name as Feast and Milvus accept it."""
        return self.name.replace("-", "_")

    @property
    def signature(self) -> Signature:
        """The signature of a model trained under this spec."""
        return Signature.of(self.model_dump())

    @property
    def item_features(self) -> dict[str, KindName]:
        return self.items.feature_columns if self.items else {}

    @property
    def user_features(self) -> dict[str, KindName]:
        return self.users.feature_columns if self.users else {}

    def under(self, signature: Signature) -> Self:
        """This spec with a release's signature in place of its own, to read the tables for it."""
        update: dict[str, Any] = {"timezone": signature.timezone, "model": signature.model}
        update["events"] = self.events.model_copy(update=dict(signature.events))
        for name, section in (("items", Items), ("users", Users)):
            table, needed = getattr(self, name), dict(getattr(signature, name))
            # It gets no `repo`: the spec's may have gone, or be that of other features.
            feast = (inputs := needed.pop("feast")) and FeastSource(repo="", **dict(inputs))
            if table and table.path:
                update[name] = table.model_copy(update=needed | {"feast": feast})
            elif any(needed.values()):
                raise InputError(f"It reads the table `{name}`, which the spec no longer has.")
            else:
                update[name] = feast and section.model_validate({"feast": feast})
        return self.model_copy(update=update)

    def without_paths(self) -> Self:
        """The spec without its paths and queries, any of which may hold a password."""

        def masked(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(masked, part))
            if not isinstance(part, Source):
                return part
            update = {name: masked(value) for name, value in part}
            return part.model_copy(update=update | {"path": part.path and "-", "sql": None})

        return self.model_copy(update={name: masked(value) for name, value in self})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        path = Path(path)
        try:
            content = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the spec {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
        return cls.parse(content, path.absolute().parent, origin=str(path))

    @classmethod
    def parse(cls, content: Any, folder: Path, origin: str = "The spec") -> Self:
        if not isinstance(content, dict):
            raise InputError(f"{origin} should hold keys such as `name` and `events`.")
        try:
            spec = cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{origin}: {explain(error)}") from None
        spec._folder = folder
        return spec


def explain(error: ValidationError) -> str:
    """The first problem, in a sentence. Of a union's complaints, wrong-type ones say the least."""
    problem = min(error.errors(), key=lambda problem: problem["type"].endswith("_type"))
    parts = map(str, problem["loc"])  # Keys, and the class names of a union's members.
    key = ".".join(part for part in parts if part.isidentifier() and not part.istitle())
    if problem["type"] == "missing":
        reason = " Events need times: history and evaluation depend on their order."
        return f"`{key}` is required.{reason if key == 'events.time' else ''}"
    return (f"in `{key}`, " if key else "") + sentence(problem)
