"""The gate: gather the evidence on a challenger, and give the verdict."""

import json

import numpy as np
import polars as pl

from twotower.pipeline.gate.comparison import GateComparison
from twotower.pipeline.gate.verdict import GateCheck, Outcome, Verdict
from twotower.pipeline.results import (
    Indexed,
    Judged,
    Registered,
)
from twotower.pipeline.runs import Run
from twotower_core.errors import TwotowerError
from twotower_core.runtime.threads import one_thread
from twotower_serving.index.index import Index
from twotower_serving.registry.promotions import promotions
from twotower_serving.registry.versions import CHALLENGER, CHAMPION
from twotower_serving.retrieval.requests import RecommendRequest
from twotower_serving.retrieval.retriever import Retriever
from twotower_training.evaluation.results import REORDER

_LEADS_TAG = "lead_over_reorder_rule"
_SAMPLE_REQUESTS = 20
_SAMPLE_K = 50
_SCORE_TOLERANCE = 0.01


@one_thread()
def gate(run: Run, registered: Registered, indexed: Indexed) -> Judged:
    comparison = GateComparison(run.spec.gate, _outcomes(run, CHALLENGER), _outcomes(run, REORDER))
    index = run.index(registered.version, indexed.snapshot)
    findings = [
        *_quality(run, comparison),
        comparison.after_fine_tuning(_outcomes(run, "final")),
        _completeness(index),
        _agreement(run, index),
    ]
    outcome, headline = _decide(run, all(each.passed is not False for each in findings))
    verdict = Verdict(outcome=outcome, headline=headline, findings=findings)
    run.registry.describe(
        registered.version,
        "\n".join([headline, "", *(f"- **{each.name}**: {each.detail}" for each in findings)]),
        {"gate": outcome, _LEADS_TAG: json.dumps(comparison.leads())},
    )
    notes = (each.detail for each in findings if each.passed is None)
    return Judged(summary="\n".join([headline, *notes]), verdict=verdict)


def _outcomes(run: Run, method: str) -> pl.DataFrame:
    return pl.read_parquet(run.outcomes_file(method), glob=False)


def _quality(run: Run, comparison: GateComparison) -> list[GateCheck]:
    champion = run.record.champion
    if champion is None:
        return [comparison.against_rule(None)]
    if run.record.compared:
        return comparison.against_champion(_outcomes(run, CHAMPION))
    detail = (
        f"It was not compared with version {champion}, which needs "
        f"{run.spec.gate.min_sessions:,} sessions that the champion has not learned from."
    )
    leads = json.loads(run.registry.version(champion).tags.get(_LEADS_TAG, "{}"))
    return [GateCheck(name="champion", passed=None, detail=detail), comparison.against_rule(leads)]


def _completeness(index: Index) -> GateCheck:
    stored, items = index.stored(), len(index.catalogue)
    detail = f"Milvus holds {stored:,} of {items:,} items."
    return GateCheck(name="index", passed=stored == items, detail=detail)


def _agreement(run: Run, index: Index) -> GateCheck:
    """Ask through Feast and Milvus, as a client would, and compare with exact scoring."""
    events = run.market.dataset.events
    if events["lat"].count():
        events = events.filter(pl.col("lat").is_not_null())
    requests = events.select("time", "lat", "lon", user_id="user").sample(
        _SAMPLE_REQUESTS, with_replacement=True, seed=0
    )
    with Retriever(run.spec, run.settings, index, "milvus") as retriever:
        exact = retriever.recommend_batch(requests, _SAMPLE_K)
        answers = [
            retriever.recommend(RecommendRequest(**request, k=_SAMPLE_K))
            for request in requests.iter_rows(named=True)
        ]
    if degraded := sorted({part for answer in answers for part in answer["degraded"]}):
        # An outage says nothing about the model, and unlike a refusal it is worth a retry.
        raise TwotowerError(f"The gate's sample requests found {' and '.join(degraded)} down.")

    served = [(at, item["score"]) for at, answer in enumerate(answers) for item in answer["items"]]
    # Scores are compared and not ids, because items that tie may come in either order.
    agree = [at for at, _ in served] == exact["request"].to_list() and np.allclose(
        [score for _, score in served], exact["score"], atol=_SCORE_TOLERANCE
    )
    detail = f"{len(answers)} sample feeds {'match' if agree else 'differ from'} exact scoring."
    return GateCheck(name="serving", passed=agree, detail=detail)


def _decide(run: Run, sound: bool) -> tuple[Outcome, str]:
    record = run.record
    challenger = f"Version {record.version}"
    stays = f"Version {record.champion} stays live." if record.champion else "Nothing is live yet."
    if run.is_behind_champion:
        return "backfill", f"{challenger} is a backfill, no newer than the champion. {stays}"
    if not sound:
        return "refuse", f"{challenger} was refused. {stays}"
    waits = f"{stays} Release it with `twotower promote`."
    with promotions(run.registry) as history:
        if history.held:
            return "held", f"{challenger} passed, but a rollback holds promotion. {waits}"
    if run.spec.gate.approval == "manual":
        return "await approval", f"{challenger} passed and awaits approval. {waits}"
    return "promote", f"{challenger} passed."
