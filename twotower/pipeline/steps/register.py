"""Put the trained release, and what was measured of it, in MLflow."""

from collections.abc import Iterator

from twotower.pipeline.record import RunRecord
from twotower.pipeline.runs import Run
from twotower.pipeline.steps.train import champion_of
from twotower_core.runtime.files import remove
from twotower_core.runtime.threads import one_thread
from twotower_serving.index.snapshots import write_content
from twotower_serving.registry.versions import CHALLENGER
from twotower_training.loop import TrainedModel


@one_thread()
def register(run: Run) -> str:
    record, market, spec = run.record, run.market, run.spec
    release = TrainedModel.load(run.work / "trained").final
    folder = run.work / "model"
    remove(folder)
    popularity = write_content(market, folder / "catalogue")
    if champion := champion_of(run):
        release = release.aligned_to(champion, market, popularity)
    release.save(folder / "release")
    version = run.registry.register(
        run.key,
        release=folder / "release",
        catalogue=folder / "catalogue",
        scored=run.work / "trained" / "scored",
        tags={"trained_through": release.trained_through.isoformat()},
    )
    record.version, record.mlflow_run = version.number, (version.experiment_id, version.run_id)

    settings = spec.model.model_dump() | spec.training.model_dump()
    run.registry.log(version.run_id, settings | {"split": record.split}, list(_metrics(record)))
    if run.is_behind_champion:
        return f"version {version.number} in MLflow"
    run.registry.point(CHALLENGER, version.number)
    return f"version {version.number} in MLflow, as `{CHALLENGER}`"


def _metrics(record: RunRecord) -> Iterator[tuple[str, float, int]]:
    assert record.evaluation and record.training
    for method, metrics in record.evaluation.overall.metrics.items():
        prefix = "" if method == CHALLENGER else f"{method.replace(',', '')}/"
        for metric, interval in metrics.items():
            yield f"{prefix}{metric}", interval.mean, 0
    for point in record.training.curve:
        yield "loss", point.loss, point.examples
        yield "validation", point.validation, point.examples
    yield "training_cpu_seconds", record.training.cpu_seconds, 0
