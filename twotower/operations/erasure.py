"""Erasing a user from everything that twotower stores."""

from twotower.pipeline.runs import WORK, runs_folder, set_aside_file
from twotower_core.runtime.files import remove
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.materialize import erase_user
from twotower_serving.api import served_log


def erase(spec: Spec, settings: Settings, user_id: str) -> None:
    """Releases need no change: a model has no table of users."""
    erase_user(spec, settings, user_id)
    served_log.erase_user(spec, settings, user_id)
    remove(set_aside_file(spec, settings))
    for copy_of_tables in runs_folder(spec, settings).glob(f"*/{WORK}"):
        remove(copy_of_tables)
