"""Erasing a user from everything that twotower stores."""

from twotower.pipeline.runs import WORK, run_lock, runs_folder
from twotower_core.errors import InputError
from twotower_core.normalization import normalize_label
from twotower_core.runtime.files import remove
from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.export import set_aside_file
from twotower_features.materialization.erasure import erase_user
from twotower_serving.api import served_log


def erase(spec: Spec, settings: Settings, user_id: str) -> None:
    """Delete a user's data. Releases need no change: a model has no table of users."""
    if (user := normalize_label(user_id)) is None:
        raise InputError("Give the id of the user to erase.")
    with lock(run_lock(spec, settings)):  # Not under a run's feet: its copy of the tables goes.
        remove(set_aside_file(spec, settings))  # First, since runs carry its rows forward.
        erase_user(spec, settings, user)
        served_log.erase_user(spec, settings, user)
        remove(set_aside_file(spec, settings))  # A run in Airflow may have written it meanwhile.
        for copy_of_tables in runs_folder(spec, settings).glob(f"*/{WORK}"):
            remove(copy_of_tables)
