"""Erasing a user from everything that twotower stores."""

from twotower.pipeline.move_to_storage import refuse_while_moving
from twotower.pipeline.runs import RUN_LOCK, WORK, runs_folder
from twotower_core.errors import InputError
from twotower_core.normalization import normalize_label
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.ingest.rejects import SET_ASIDE
from twotower_features.locks import hold
from twotower_features.materialization.erasure import erase_user
from twotower_serving.api import served_log


def erase(spec: Spec, settings: Settings, user_id: str) -> None:
    """Delete a user's data. Releases need no change: a model has no table of users."""
    if (user := normalize_label(user_id)) is None:
        raise InputError("Give the id of the user to erase.")
    refuse_while_moving(spec, settings)
    state, runs = settings.state(spec), runs_folder(spec, settings)
    with hold(spec, settings, RUN_LOCK):  # Not under a run's feet: its copy of the tables goes.
        state.remove([SET_ASIDE])  # First, since runs carry its rows forward.
        erase_user(spec, settings, user)
        served_log.erase_user(spec, settings, user)
        state.remove([SET_ASIDE])  # A run in Airflow may have written it meanwhile.
        for run in runs.children():
            (runs / run / WORK).clear()
