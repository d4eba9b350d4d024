"""Running the query tower on requests and their users' features, singly or in a batch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twotower_core.arrays import Bools
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.request_batch import Requests
from twotower_core.model.score import ItemVectors, Queries
from twotower_core.release import Release
from twotower_features.lookup.users import UserFeatures


@dataclass(frozen=True)
class EmbeddedRequests:
    requests: Requests  # With their users' profiles, and last known places where they gave none.
    queries: Queries
    lost: Bools  # No place is known, and the market is one where a feed needs it.

    @classmethod
    def of(
        cls,
        release: Release,
        catalogue: Catalogue,
        items: ItemVectors,
        requests: Requests,
        users: UserFeatures,
    ) -> Self:
        history, lost = users.history, np.zeros(len(requests), bool)
        if history.time.max(initial=0) > requests.time.min():
            asked_at = np.repeat(requests.time, np.diff(history.offsets))
            history = replace(history, time=np.minimum(history.time, asked_at))
        if release.signature.events.location and (unplaced := np.isnan(requests.lat)).any():
            lat, lon = np.where(unplaced, history.last_places(), (requests.lat, requests.lon))
            requests, lost = replace(requests, lat=lat, lon=lon), np.isnan(lat) & catalogue.located
        if users.profile:
            requests = replace(requests, columns={**requests.columns, **users.profile})
        return cls(requests, release.embed_queries(catalogue, items, requests, history), lost)
