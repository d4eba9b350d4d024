import numpy as np

from tests.training.evaluation.markets import day, market_of
from twotower_training.evaluation.baselines.deepmf import DeepMF
from twotower_training.evaluation.baselines.rules import Rules
from twotower_training.evaluation.results import DEEPMF, POPULAR
from twotower_training.evaluation.scoring import score_methods


def test_each_area_gets_a_model_that_learns_tastes():
    """Users keep to one of six sets of eight items in their town, which popularity cannot tell."""
    rng, towns = np.random.default_rng(0), [{"lat": 10.0, "lon": lon} for lon in (0.0, 20.0)]
    items = [{"id": str(n), "radius_km": 5.0} | towns[n // 48] for n in range(96)]
    events = [
        (str(user), str(user % 12 * 8 + item), days, towns[user % 12 // 6])
        for user in range(120)
        for days, item in enumerate(rng.permutation(8)[:6])
    ]
    market = market_of(events, items)

    deepmf = DeepMF.fit(market, day(5))

    summary = score_methods(market, day(5), [deepmf, Rules(market, day(5))]).summary
    assert len(deepmf.models) == 2
    assert summary.mean(DEEPMF, "recall@10") > 0.9
    assert summary.mean(POPULAR, "recall@10") < 0.4
