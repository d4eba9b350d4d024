"""Opening the online database that the settings name."""

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.online.database import Database


def open_database(spec: Spec, settings: Settings, timeout_s: float = 60) -> Database:
    """`timeout_s` is how long a Redis server may stay silent before it counts as down."""
    if settings.redis_url:
        from twotower_features.online.redis import RedisDatabase

        return RedisDatabase(spec, settings.redis_url, timeout_s)

    from twotower_features.online.sqlite import SqliteDatabase

    return SqliteDatabase(spec, settings)
