"""Keeping the logs and the run history of our own Airflow from growing for ever.

`python -m twotower.local.retention` prunes the Airflow of its environment once.
"""

import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from twotower_core.errors import InputError

KEEP_DAYS = "TWOTOWER_AIRFLOW_KEEP_DAYS"

_MOST_DAYS = 36_500
_MOST_LOG_BYTES = 10 * 2**20
_LOG_FOLDERS = ("base_log_folder", "dag_processor_child_process_log_directory")
# Not `dag`, which would forget that a DAG is paused if Airflow was off for long enough.
_TABLES = "asset_event,dag_run,job,log,task_instance"


def days_to_keep() -> int | None:
    """The days of logs and runs that the environment asks to keep, or None if it does not say."""
    if not (days := os.environ.get(KEEP_DAYS)):
        return None
    if not (days.isdecimal() and 1 <= int(days) <= _MOST_DAYS):
        raise InputError(f"{KEEP_DAYS} is `{days}`. Give a whole number from 1 to {_MOST_DAYS}.")
    return int(days)


def prune_daily() -> None:
    """Prune Airflow now and then every day, in another process, for as long as this one lives."""

    def repeat() -> None:
        while True:
            subprocess.run([sys.executable, "-P", "-m", __name__], check=False)
            time.sleep(timedelta(days=1).total_seconds())

    threading.Thread(target=repeat, daemon=True).start()


def rotate_logs(folder: Path) -> None:
    """Empty each log that has grown large, and keep its end as `NAME.log.1`.

    The file stays the same one, since its service has it open for appending.
    """
    for log in folder.glob("*.log"):
        with suppress(OSError):  # No service is stopped for the sake of a log.
            if log.stat().st_size > _MOST_LOG_BYTES:
                with log.open("r+b") as file:
                    file.seek(-_MOST_LOG_BYTES, os.SEEK_END)
                    end = file.read()
                    file.truncate(0)
                log.with_suffix(".log.1").write_bytes(end)


def delete_logs(root: Path, before: datetime) -> None:
    """Delete the logs last written before a time, and the folders that this leaves empty."""
    for log in list(root.rglob("*.log")):
        with suppress(OSError):  # Above all, a folder that is not empty.
            if log.stat().st_mtime < before.timestamp():
                log.unlink()
                for folder in log.relative_to(root).parents[:-1]:
                    (root / folder).rmdir()


def _prune(days: int) -> None:
    from airflow.configuration import conf

    before = datetime.now(UTC) - timedelta(days)
    for option in _LOG_FOLDERS:
        delete_logs(Path(conf.get("logging", option)).expanduser(), before)
    sys.argv[1:] = ["db", "clean", "--clean-before-timestamp", before.isoformat(), "--yes"]
    sys.argv += ["--tables", _TABLES, "--skip-archive", "--batch-size", "1000"]
    runpy.run_module("airflow", run_name="__main__")


if __name__ == "__main__" and (asked := days_to_keep()):
    _prune(asked)
