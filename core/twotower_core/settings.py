"""Where state lives, and which real services stand in for the embedded ones."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from twotower_core.redaction import remember_address, remember_token
from twotower_core.spec import Spec

if TYPE_CHECKING:
    from twotower_core.runtime.storage import Storage

Secret = Annotated[str | None, Field(repr=False), AfterValidator(remember_address)]
Token = Annotated[str | None, Field(repr=False), AfterValidator(remember_token)]


class Settings(BaseSettings):
    """The environment's `TWOTOWER_*` variables. A service left as None is embedded in `home`."""

    model_config = SettingsConfigDict(
        frozen=True, env_prefix="TWOTOWER_", env_ignore_empty=True, validate_by_name=True
    )

    home: Path = Path(".twotower")
    mlflow_uri: Secret = Field(default=None, validation_alias="MLFLOW_TRACKING_URI")
    ray_address: Secret = Field(default=None, validation_alias="RAY_ADDRESS")
    milvus_uri: Secret = None
    milvus_token: Token = None
    milvus_bucket: Secret = None
    redis_url: Secret = None
    feast_registry: Secret = None
    airflow_database: Secret = None
    storage_uri: Secret = None
    api_key: Token = None

    @classmethod
    def from_environment(cls, spec: Spec) -> Self:
        """The settings for a spec, whose home is beside it unless `TWOTOWER_HOME` is set."""
        settings = cls()
        home = settings.home if "home" in settings.model_fields_set else spec.folder / settings.home
        return settings.model_copy(update={"home": home.expanduser().resolve()})

    def folder(self, *parts: str) -> Path:
        """A folder in the home, made if need be. Only its owner can enter a home that we make."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.home.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def storage(self, *parts: str) -> Storage:
        """A folder of durable files: under `TWOTOWER_STORAGE_URI`, or else in the home."""
        from twotower_core.runtime.storage import Storage

        return Storage(self.storage_uri or str(self.folder())) / "/".join(parts)

    def state(self, spec: Spec) -> Storage:
        """The small files that a spec keeps from one run to the next."""
        return self.storage("state", spec.slug)
