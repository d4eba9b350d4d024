"""Read the user's tables, and stop the run if they look broken."""

from twotower.pipeline.results import Validated
from twotower.pipeline.runs import Run
from twotower_core.data.market import Market
from twotower_features.export import accept_export, read_export, set_aside_file, validate_export
from twotower_training.evaluation.splitting import default_split


def validate(run: Run) -> Validated:
    spec, settings, record = run.spec, run.settings, run.record
    export = read_export(spec, settings, run.frames, record.cutoff)
    validation = validate_export(
        spec, settings, export, cutoff=record.cutoff, accept_changes=record.accept_changes
    )
    run.market = Market(spec, export.dataset)
    if record.pipeline == "retrain":
        default_split(run.market)  # Too little data stops the run before any feature changes.
    export.dataset.save(run.work / "dataset")
    if not record.cutoff:
        accept_export(spec, settings, validation)
    summary = export.summary.describe(set_aside_file(spec, settings))
    return Validated(summary=summary, data=export.summary, validation=validation)
