"""Embed the catalogue with the challenger, and load the vectors into Milvus."""

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Indexed, Registered


def index(run: Run, registered: Registered) -> Indexed:
    snapshot = run.take_snapshot()
    built = run.index(registered.version, snapshot)
    summary = f"{len(built.catalogue):,} items in the Milvus collection {built.name}"
    return Indexed(summary=summary, snapshot=snapshot)
