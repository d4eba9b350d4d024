"""The gate: gather the evidence on a challenger, and give the verdict."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from twotower.pipeline.gate.comparison import FLOORS, GateComparison
from twotower.pipeline.gate.verdict import GateCheck, Outcome, Verdict
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Indexed, Judged, Registered, Trained
from twotower.pipeline.tables_by_signature import has_fresh_data
from twotower_core.arrays import Floats
from twotower_core.errors import TwotowerError
from twotower_core.runtime.threads import one_thread
from twotower_serving.index.index import Index
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import CHALLENGER, CHAMPION
from twotower_serving.retrieval.requests import RecommendRequest
from twotower_serving.retrieval.retriever import Retriever

_SAMPLE_REQUESTS = 20
_SAMPLE_K = 50
_SCORE_TOLERANCE = 0.01
_LEAST_SAMPLE_OVERLAP = 0.9  # Where the search is approximate: so few feeds show only a fault.


@one_thread()
def gate(run: Run, trained: Trained, registered: Registered, indexed: Indexed) -> Judged:
    def outcomes(method: str) -> pl.DataFrame:
        return pl.read_parquet(run.outcomes_file(method), glob=False)

    rules = {name: outcomes(name) for name in FLOORS}
    comparison = GateComparison(run.spec.gate, outcomes(CHALLENGER), rules)
    checks = (
        comparison.against_champion(outcomes(CHAMPION))
        if trained.compared
        else [comparison.against_rules()]
    )
    index = run.index(registered.version, indexed.snapshot)
    lists = index.lists()
    checks += [comparison.after_fine_tuning(outcomes("final")), _completeness(index, lists)]

    doubt = trained.doubt
    if has_fresh_data(run.spec, run.settings, registered.version, run.spec.signature):
        checks.append(_agreement(run, index, _LEAST_SAMPLE_OVERLAP if lists.effort else 1))
    else:  # A backfill, or the spec was edited during the run.
        doubt = doubt or "The newest features and catalogue are not stored under its signature."
    if doubt:
        checks.insert(0, GateCheck(name="proof", passed=None, detail=doubt))

    sound = all(each.passed is not False for each in checks)
    outcome, headline = _decide(run, trained, registered.version, sound=sound, proven=not doubt)
    description = "\n".join(
        [headline, "", *(f"- **{each.name}**: {each.detail}" for each in checks)]
    )
    run.registry.describe(registered.version, description, {"gate": outcome})
    return Judged(
        summary="\n".join([headline, *(each.detail for each in checks if each.passed is None)]),
        verdict=Verdict(outcome=outcome, headline=headline, findings=checks),
    )


def _completeness(index: Index, lists: Lists) -> GateCheck:
    with Milvus.connect(index.settings) as milvus:
        stored, items = milvus.count(index.name), len(index.catalogue)
    detail = f"Milvus holds {stored:,} of {items:,} items."
    if lists.effort:
        detail += (
            f" A search of about {lists.effort:,} finds {lists.overlap:.1%} of the exact feed."
        )
    return GateCheck(name="index", passed=stored == items, detail=detail)


def _agreement(run: Run, index: Index, least_overlap: float) -> GateCheck:
    """Ask through Feast and Milvus, as a client would, and compare with exact scoring."""
    events = run.market.sample.dataset.events
    if events["lat"].count():
        events = events.filter(pl.col("lat").is_not_null())
    requests = events.select("time", "lat", "lon", user_id="user").sample(
        _SAMPLE_REQUESTS, with_replacement=True, seed=0
    )
    if feast := run.spec.signature.users.feast:
        # Feast's online store has no past values. Whole weeks later, the same items are open.
        weeks = (datetime.now(UTC) - pl.col("time")).dt.total_days() // 7 + 1
        requests = requests.with_columns(time=pl.col("time") + pl.duration(weeks=weeks))
    with Retriever(run.spec, run.settings, index, "milvus") as retriever:
        exact = retriever.recommend_batch(requests, _SAMPLE_K)
        answers = [
            retriever.recommend(RecommendRequest(**request, k=_SAMPLE_K))
            for request in requests.iter_rows(named=True)
        ]
        steady = not feast or exact.equals(retriever.recommend_batch(requests, _SAMPLE_K))
    if degraded := sorted({part for answer in answers for part in answer["degraded"]}):
        # An outage says nothing about the model, and unlike a refusal it is worth a retry.
        raise TwotowerError(f"The gate's sample requests found {' and '.join(degraded)} down.")

    served = [np.array([item["score"] for item in answer["items"]]) for answer in answers]
    best = [exact.filter(request=at)["score"].to_numpy() for at in range(len(answers))]
    overlap = sum(map(_shared, served, best, strict=True)) / len(exact) if len(exact) else 1
    agree = [*map(len, served)] == [*map(len, best)] and overlap >= least_overlap
    if not (agree or steady):
        raise TwotowerError("Users' features changed during the gate's sample requests.")
    match = "match" if overlap == 1 else f"match {overlap:.1%} of"
    detail = f"{len(answers)} sample feeds {match if agree else 'differ from'} exact scoring."
    return GateCheck(name="serving", passed=agree, detail=detail)


def _shared(served: Floats, exact: Floats) -> int:
    """How many of two falling series of scores pair off. Ids would not do: items may tie."""
    shared, rest = 0, iter(exact)
    for score in served:
        partner = next((each for each in rest if each <= score + _SCORE_TOLERANCE), -np.inf)
        shared += partner >= score - _SCORE_TOLERANCE
    return shared


def _decide(
    run: Run, trained: Trained, version: str, *, sound: bool, proven: bool
) -> tuple[Outcome, str]:
    challenger = f"Version {version}"
    stays = (
        f"Version {trained.champion} stays live." if trained.champion else "Nothing is live yet."
    )
    if trained.superseded:
        return "backfill", f"{challenger} is a backfill, no newer than the champion. {stays}"
    if not sound:
        return "refuse", f"{challenger} was refused. {stays}"
    waits = f"{stays} Release it with `twotower promote`."
    if not proven:
        return "await approval", f"{challenger} is unproven and awaits approval. {waits}"
    with promotions(run.registry) as history:
        if history.held:
            return "held", f"{challenger} passed, but a rollback holds promotion. {waits}"
    if run.spec.gate.approval == "manual":
        return "await approval", f"{challenger} passed and awaits approval. {waits}"
    return "promote", f"{challenger} passed."
