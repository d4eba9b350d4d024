"""Embed the catalogue with the challenger, and load the vectors into Milvus."""

from twotower.pipeline.results import Indexed, Registered
from twotower.pipeline.runs import Run


def index(run: Run, registered: Registered) -> Indexed:
    snapshot = run.take_snapshot()
    built = run.index(registered.version, snapshot)
    summary = f"{len(built.catalogue):,} items in the Milvus collection {built.name}"
    return Indexed(summary=summary, snapshot=snapshot)
