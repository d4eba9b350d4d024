"""`python -m twotower.local.scheduler`: `airflow scheduler`, with the steps' libraries imported.

The local executor forks each task from the scheduler. A task would otherwise spend several seconds
on imports, which on a small market is most of its time.

With `TWOTOWER_AIRFLOW_KEEP_DAYS` set, it also deletes older logs and runs.
"""

import runpy
import sys
from contextlib import suppress
from importlib import import_module

from twotower.local.retention import days_to_keep, prune_daily
from twotower_core.runtime.garbage import collect_rarely

# The steps themselves are left out: they start polars's threads, which a fork would lose.
LIBRARIES = (
    "twotower_serving.registry.versions",  # It sets MLflow's defaults, so it comes first.
    "torch",
    "mlflow.pyfunc",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "great_expectations",
    "feast",
)


def main() -> None:
    collect_rarely()
    if sys.platform == "linux":  # Elsewhere each task gets a new interpreter.
        for name in LIBRARIES:
            with suppress(ImportError):  # A task that needs it will say so.
                import_module(name)
    if days_to_keep():
        prune_daily()
    sys.argv[1:1] = ["scheduler"]
    runpy.run_module("airflow", run_name="__main__")


if __name__ == "__main__":
    main()
