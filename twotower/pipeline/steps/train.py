"""Train a challenger, and score it where neither it nor the champion has trained."""

import logging

import polars as pl

from twotower.pipeline.runs import Run
from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.errors import TwotowerError
from twotower_core.release import Release
from twotower_core.runtime.files import remove
from twotower_core.runtime.threads import one_thread
from twotower_serving.registry.versions import CHALLENGER, CHAMPION
from twotower_training import loop
from twotower_training.evaluation import scoring
from twotower_training.evaluation.results import REORDER
from twotower_training.evaluation.splitting import default_split, held_out
from twotower_training.examples import prepare

logger = logging.getLogger(__name__)


def train(run: Run) -> str:
    record, market = run.record, run.market
    record.champion = run.registry.resolve(CHAMPION)
    champion = champion_of(run)
    split = default_split(market)
    if champion:
        unseen = max(split, to_micros(champion.trained_through))
        record.compared = len(held_out(market, unseen)) >= run.spec.gate.min_sessions
        split = unseen if record.compared else split
    record.split = to_datetime(split)

    # A champion that has learned from the held-out window would carry it into the challenger.
    may_continue = champion and to_micros(champion.trained_through) <= split
    warm_start = champion if run.spec.training.warm_start and may_continue else None
    examples, out = run.work / "examples", run.work / "trained"
    remove(examples)
    remove(out)
    prepare(market, split, examples, warm_start=warm_start)
    if record.local:
        loop.train(examples, out, progress=run.progress)
    else:
        from twotower_training.ray.launch import train_on_ray

        train_on_ray(examples, out, run.spec, run.settings, run_id=run.key, progress=run.progress)
    remove(examples)

    trained = loop.TrainedModel.load(out)
    record.training = trained.record
    where = "in this process" if record.local else "on Ray Train"
    start = f", starting from version {record.champion}" if warm_start else ""
    return f"{trained.final.parameters:,} parameters {where}{start}"


@one_thread()
def evaluate(run: Run) -> str:
    record = run.record
    assert record.split
    split, trained = to_micros(record.split), loop.TrainedModel.load(run.work / "trained")
    releases = {CHALLENGER: trained.scored}
    if record.compared and (champion := champion_of(run)):
        releases[CHAMPION] = champion
    scored = scoring.evaluate(run.market, split, releases, run.progress)
    record.evaluation = summary = scored.summary

    outcomes = {name: scored.outcomes[name] for name in (*releases, REORDER)}
    outcomes["final"] = scoring.outcomes_of(run.market, split, trained.final)
    for name, frame in outcomes.items():
        frame.write_parquet(run.work / f"{name}.parquet")
    return (
        f"recall@10 {summary.mean(CHALLENGER, 'recall@10'):.3f} "
        f"(reorder rule {summary.mean(REORDER, 'recall@10'):.3f}) "
        f"on {summary.overall.sessions:,} held-out sessions"
    )


def saved_outcomes(run: Run, method: str) -> pl.DataFrame:
    return pl.read_parquet(run.work / f"{method}.parquet", glob=False)


def champion_of(run: Run) -> Release | None:
    """The champion when training began. One that cannot be opened must not block its successor."""
    if run.record.champion is None:
        return None
    run.registry.version(run.record.champion)  # MLflow being down is another matter.
    try:
        return run.registry.load(run.record.champion)
    except TwotowerError as error:
        logger.warning("Going on without the champion. %s", error)
        return None
