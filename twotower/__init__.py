"""Turn an order log and a catalogue into a live, location-aware recommendation service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from twotower_core.errors import InputError, RefusedError, TwotowerError

if TYPE_CHECKING:
    from twotower.project import Project
    from twotower_serving.retrieval.requests import (
        EmbedRequest,
        RankRequest,
        RecommendRequest,
        SimilarRequest,
    )

__all__ = [
    "EmbedRequest",
    "InputError",
    "Project",
    "RankRequest",
    "RecommendRequest",
    "RefusedError",
    "SimilarRequest",
    "TwotowerError",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the CLI and Airflow's parser start at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "twotower.project" if name == "Project" else "twotower_serving.retrieval.requests"
    return getattr(import_module(module), name)
