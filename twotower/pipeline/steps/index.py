"""Index a release, and make it live."""

from twotower.pipeline.runs import Run
from twotower_core.errors import RefusedError
from twotower_serving.index.index import Index, build_index
from twotower_serving.index.snapshots import Snapshot, make_current, take_snapshot
from twotower_serving.registry.promotions import promotions
from twotower_serving.registry.versions import CHAMPION


def index(run: Run) -> str:
    assert run.record.version
    run.record.snapshot = take_snapshot(run.market, run.settings, run.as_of).name
    built = index_of(run, run.record.version)
    return f"{len(built.catalogue):,} items in the Milvus collection {built.name}"


def promote(run: Run) -> str:
    record = run.record
    assert record.verdict and record.version
    if record.verdict.outcome != "promote":
        return "nothing changed"
    with promotions(run.registry) as history:
        live = run.registry.resolve(CHAMPION)
        if live != record.version:
            if live != record.champion or history.held:
                raise RefusedError(
                    f"Version {live} went live during this run, and version {record.version} was "
                    "not compared with it. Run again, or promote it yourself."
                )
            history.move(record.version, "gate")
    make_current(run.spec, run.settings, _snapshot(run))
    return f"version {record.version} is `{CHAMPION}`"


def reindex(run: Run) -> str:
    champion = run.registry.resolve(CHAMPION)
    if champion is None:
        return "nothing changed: there is no champion yet"
    if run.record.cutoff:
        return "nothing changed: a backfill leaves the live index alone"
    run.record.snapshot = take_snapshot(run.market, run.settings, run.as_of).name
    built = index_of(run, champion)
    make_current(run.spec, run.settings, built.snapshot)
    return f"version {champion} now serves {len(built.catalogue):,} items from {built.name}"


def index_of(run: Run, version: str) -> Index:
    """A version applied to the run's catalogue; built unless it is already there."""
    release = run.registry.load(version)
    return build_index(run.spec, run.settings, version, release, _snapshot(run), run.progress)


def _snapshot(run: Run) -> Snapshot:
    assert run.record.snapshot
    return Snapshot.open(run.spec, run.settings, run.record.snapshot)
