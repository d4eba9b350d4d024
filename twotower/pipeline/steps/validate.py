"""Read the user's tables, for the spec and for each kept release, and stop if they look broken."""

from dataclasses import replace

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Validated
from twotower.pipeline.tables_by_signature import read_under
from twotower_core.errors import InputError, TwotowerError
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.export import accept_export, read_export, set_aside_file, validate_export
from twotower_features.feast_inputs.datasets import with_feast_inputs
from twotower_features.feast_inputs.outages import FeastDownError
from twotower_features.feast_inputs.repos import remember_repos
from twotower_features.store.staged import Export
from twotower_features.validation.checks import Validation
from twotower_serving.index.folders import is_served
from twotower_serving.registry.versions import CHAMPION


def validate(run: Run) -> Validated:
    with run.store.using(to_commit=not run.record.cutoff):
        return _validate(run)


def _validate(run: Run) -> Validated:
    spec, settings, record, store = run.spec, run.settings, run.record, run.store
    quick = record.pipeline == "features"
    export = read_export(spec, settings, store, run.frames, record.cutoff, quick=quick)
    validation = _validated(run, spec, export)
    export = _with_feast_inputs(run, spec.signature, export)
    market = export.market
    if record.pipeline == "retrain":
        from twotower_training.evaluation.splitting import default_split

        default_split(market)  # Too little data stops the run before any feature changes.

    readings, lapsed, warnings = {spec.signature.tables_key: (market, validation)}, [], []
    for version, signature in run.kept_signatures().items():
        if signature.tables_key not in readings:
            try:
                own = read_under(
                    signature, spec, settings, store, run.frames, record.cutoff, quick=quick
                )
                passed = _validated(run, own_spec := spec.under(signature), own)
                own = _with_feast_inputs(run, signature, own)
                readings[signature.tables_key] = replace(own.market, spec=own_spec), passed
            except (InputError, FeastDownError) as error:
                in_service = _is_in_service(run, version)
                warnings.append(_without_data(run, version, error, in_service))
                lapsed += [] if in_service else [version]

    remember_repos(spec, settings)
    for reading, _ in readings.values():
        run.keep(reading)
    if not record.cutoff:
        store.commit({key: reading.tables for key, (reading, _) in readings.items()})
        for reading, passed in reversed(readings.values()):
            accept_export(reading.spec, settings, passed)
    data = export.summary.model_copy(update={"warnings": export.summary.warnings + warnings})
    summary = data.describe(set_aside_file(spec, settings))
    return Validated(summary=summary, data=data, validation=validation, lapsed=lapsed)


def _validated(run: Run, spec: Spec, export: Export) -> Validation:
    record = run.record
    return validate_export(
        spec, run.settings, export, cutoff=record.cutoff, accept_changes=record.accept_changes
    )


def _with_feast_inputs(run: Run, signature: Signature, export: Export) -> Export:
    """The export with the company's features that the run needs. An hourly run needs none."""
    pipeline = run.record.pipeline
    past, present = pipeline == "retrain", pipeline != "features"
    return with_feast_inputs(export, signature, run.spec, run.settings, past=past, present=present)


def _is_in_service(run: Run, version: str) -> bool:
    return version == run.registry.resolve(CHAMPION) or is_served(run.spec, run.settings, version)


def _without_data(run: Run, version: str, cause: TwotowerError, in_service: bool) -> str:
    """The warning about a release that gets no new data, or the error if the run must stop.

    A run that may lead to its replacement goes on, and leaves its features as they are.
    """
    record = run.record
    stop = InputError if isinstance(cause, InputError) else TwotowerError  # An outage is retried.
    problem = f"The tables cannot be read as version {version} was trained to read them. {cause}"
    if version == record.prepares:
        raise stop(f"{problem}\nIt cannot be served until they can.")
    if not in_service:
        return f"{problem} It cannot be served until they can."
    if record.pipeline == "retrain" or record.prepares:
        return f"{problem} It goes on serving with the features that it has."
    raise stop(
        f"{problem}\nIt is being served, so nothing was changed. Put back what it reads, or "
        "train a model under the new spec with `twotower run` and promote that."
    )
