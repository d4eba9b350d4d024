"""Running the query tower on requests and their users' features, singly or in a batch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twotower_core.arrays import Bools
from twotower_core.data.clock import MINUTE
from twotower_core.data.requests import Requests
from twotower_core.model.score import Queries
from twotower_features.lookup.users import UserFeatures
from twotower_serving.index.index import Index
from twotower_serving.retrieval.request_encoding import last_places

# A request for "now" also sees live events stamped this far ahead, since clients' clocks differ.
CLOCK_SKEW = 5 * MINUTE


@dataclass(frozen=True)
class EmbeddedRequests:
    requests: Requests  # With their users' profiles, and last known places where they gave none.
    queries: Queries
    lost: Bools  # No place is known, and the market is one where a feed needs it.

    @classmethod
    def of(cls, index: Index, requests: Requests, users: UserFeatures) -> Self:
        history, lost = users.history, np.zeros(len(requests), bool)
        if history.time.max(initial=0) > requests.time.min():
            asked_at = np.repeat(requests.time, np.diff(history.offsets))
            history = replace(history, time=np.minimum(history.time, asked_at))
        if index.release.spec.events.location and np.isnan(requests.lat).any():
            requests = last_places(requests, history)
            lost = np.isnan(requests.lat) & index.catalogue.located
        if users.profile:
            requests = replace(requests, columns={**requests.columns, **users.profile})
        queries = index.release.embed_queries(index.catalogue, index.items, requests, history)
        return cls(requests, queries, lost)
