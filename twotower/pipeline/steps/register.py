"""Put the trained release, and what was measured of it, in MLflow."""

from collections.abc import Iterator

from twotower.pipeline.comparison_split import working_champion
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Evaluated, Registered, Trained
from twotower_core.runtime.files import remove
from twotower_core.runtime.threads import one_thread
from twotower_serving.index.catalogue_files import write_catalogue
from twotower_serving.mlflow_packaging import save_model
from twotower_serving.registry.versions import CHALLENGER


@one_thread()
def register(run: Run, trained: Trained, evaluated: Evaluated) -> Registered:
    market, spec, release = run.market, run.spec, run.model.final
    folder = run.work / "model"
    remove(folder)
    popularity = write_catalogue(market, folder / "catalogue")
    if champion := working_champion(run, trained.champion):
        release = release.aligned_to(champion, market.sample, popularity)
    release.save(folder / "release")
    save_model(folder / "mlflow", folder / "release", folder / "catalogue")
    version = run.registry.register(
        run.key,
        model=folder / "mlflow",
        scored=run.trained / "scored",
        tags={"trained_through": release.trained_through.isoformat()},
    )

    settings = spec.model.model_dump() | spec.training.model_dump() | {"split": trained.split}
    run.registry.log(version.run_id, settings, list(_metrics(trained, evaluated)))
    summary = f"version {version.number} in MLflow"
    if not trained.superseded:
        run.registry.point(CHALLENGER, version.number)
        summary += f", as `{CHALLENGER}`"
    return Registered(
        summary=summary, version=version.number, mlflow_run=(version.experiment_id, version.run_id)
    )


def _metrics(trained: Trained, evaluated: Evaluated) -> Iterator[tuple[str, float, int]]:
    for method, metrics in evaluated.evaluation.overall.metrics.items():
        prefix = "" if method == CHALLENGER else f"{method.replace(',', '')}/"
        for metric, interval in metrics.items():
            yield f"{prefix}{metric}", interval.mean, 0
    for point in trained.training.curve:
        yield "loss", point.loss, point.examples
        yield "validation", point.validation, point.examples
    yield "training_cpu_seconds", trained.training.cpu_seconds, 0
