"""The champion that a challenger is trained and judged against."""

import logging

from twotower.pipeline.runs import Run
from twotower_core.errors import TwotowerError
from twotower_core.release import Release

logger = logging.getLogger(__name__)


def working_champion(run: Run, version: str | None) -> Release | None:
    """The champion's release, or None if it cannot be opened: that must not block its successor."""
    if version is None:
        return None
    run.registry.version(version)  # MLflow being down is another matter.
    try:
        return run.release(version)
    except TwotowerError as error:
        logger.warning("Going on without the champion. %s", error)
        return None
