"""Embed the catalogue with the challenger, and load the vectors into Milvus."""

from twotower.pipeline.results import Indexed, Registered
from twotower.pipeline.runs import Run
from twotower_serving.index.snapshots import take_snapshot


def index(run: Run, registered: Registered) -> Indexed:
    snapshot = take_snapshot(run.market, run.settings, run.as_of).name
    built = run.index(registered.version, snapshot)
    summary = f"{len(built.catalogue):,} items in the Milvus collection {built.name}"
    return Indexed(summary=summary, snapshot=snapshot)
