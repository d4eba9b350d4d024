"""Requests to the API, and what each release must answer, by brute force from the tables."""

from dataclasses import replace

import numpy as np

from twotower_core.data.clock import to_datetime
from twotower_core.data.history import History
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import score
from twotower_core.reach import reach

ROUTES = ("recommend", "rank", "similar")
K, TOLERANCE = 5, 1e-3


class Oracle:
    """A question is a route and a user, who asks at the time and place of their last session.

    `markets` has each export by name. The users must have the same events in all of them.
    """

    def __init__(self, markets, users):
        self.markets, self.scores = markets, {}
        market = next(iter(markets.values()))
        self.ranked = market.catalogue.ids[::5].to_list()
        self.bodies = {
            (route, user): self._body(market, route, user) for user in users for route in ROUTES
        }

    def add(self, version, release):
        """Score every item for every question, with each export, with features and without."""
        for export, market in self.markets.items():
            items = release.embed_items(market.catalogue, Popularity.of(market, market.end))
            for question in self.bodies:
                for cold in (False, True):
                    scores = self._score(market, release, items, question, cold)
                    self.scores[version, export, question, cold] = scores

    def exports_behind(self, question, answer):
        """The exports with which the release that an answer names gives its items and scores."""
        cold, version = "features" in answer["degraded"], answer["release"]
        return {
            export
            for export in self.markets
            if _is_top(answer["items"], self.scores[version, export, question, cold])
        }

    def _body(self, market, route, user):
        request = _last_session(market, user).requests
        time = to_datetime(request.time[0]).isoformat()
        body = {"time": time, "lat": request.lat[0], "lon": request.lon[0], "k": K}
        if route == "similar":
            return body | {"item_id": self.ranked[0]}
        return body | {"user_id": user} | ({"item_ids": self.ranked} if route == "rank" else {})

    def _score(self, market, release, items, question, cold):
        """The score of each item that may be in the answer."""
        (route, user), catalogue = question, market.catalogue
        session, rows = _last_session(market, user), np.arange(len(catalogue))
        profile = {name: session.requests.columns[name] for name in market.spec.user_features}
        request = replace(session.requests, columns={} if cold else profile)
        near = reach(catalogue, request, rows, catalogue.available)
        allowed = catalogue.ids.is_in(self.ranked).to_numpy() if route == "rank" else near.mask[0]
        if route == "similar":
            vectors, row = release.exported(items.vectors), catalogue.row_of[self.ranked[0]]
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            scores, allowed = vectors @ vectors[row], allowed & (rows != row)
        else:
            history = session.history(market.log, release.signature.model.history)
            history = History.empty(1) if cold else history
            query = release.embed_queries(catalogue, items, request, history)
            (scores,) = score(query, query.vectors @ items.vectors.T, near.km, rows)
        return dict(zip(catalogue.ids.filter(allowed), scores[allowed], strict=True))


def _last_session(market, user):
    sessions = market.sessions
    return sessions.take(np.flatnonzero(sessions.user == market.log.user_ids.index_of(user))[-1:])


def _is_top(items, scores):
    """Whether these are the best items, with their own scores. Near ties may go either way."""
    best = sorted(scores.values(), reverse=True)[:K]
    given = [item["score"] for item in items]
    own = [scores.get(item["id"], np.nan) for item in items]
    distinct = {item["id"] for item in items}
    return len(items) == len(distinct) == len(best) and np.allclose(
        [own, best], given, 0, TOLERANCE
    )
