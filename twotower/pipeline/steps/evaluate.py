"""Score the challenger on sessions that neither it nor the champion has learned from."""

from twotower.pipeline.comparison_split import rival
from twotower.pipeline.gate.comparison import FLOORS
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Evaluated, Trained
from twotower_core.data.clock import to_micros
from twotower_core.runtime.threads import one_thread
from twotower_serving.registry.versions import CHALLENGER, CHAMPION
from twotower_training.evaluation import scoring
from twotower_training.evaluation.results import REORDER
from twotower_training.evaluation.splitting import held_out_users


@one_thread()
def evaluate(run: Run, trained: Trained) -> Evaluated:
    split, releases = to_micros(trained.split), {CHALLENGER: run.model.scored}
    market, own_markets = held_out_users(run.market, split), {}
    if trained.champion and trained.compared:
        releases[CHAMPION] = rival(run, trained.champion, split)
        if (own := run.market_under(releases[CHAMPION].signature)) and own is not run.market:
            own_markets[CHAMPION] = own.of_users(market.log.user_ids)
    scored = scoring.evaluate(market, split, releases, run.progress, own_markets=own_markets)
    evaluation = scored.summary

    outcomes = {name: scored.outcomes[name] for name in (*releases, *FLOORS)}
    outcomes["final"] = scoring.outcomes_of(market, split, run.model.final)
    for name, frame in outcomes.items():
        run.save_outcomes(name, frame)
    summary = (
        f"recall@10 {evaluation.mean(CHALLENGER, 'recall@10'):.3f} "
        f"(reorder rule {evaluation.mean(REORDER, 'recall@10'):.3f}) "
        f"on {evaluation.overall.sessions:,} held-out sessions"
    )
    return Evaluated(summary=summary, evaluation=evaluation)
