"""Feeds, rankings, similar items and vectors from one index, for HTTP, the CLI and Python."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import CLOCK_SKEW, local_minutes, zones_at
from twotower_core.errors import InputError, TwotowerError
from twotower_core.model.score import score, score_parts
from twotower_core.reach import reach
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.operations import SearchMode
from twotower_features.lookup.users import UserFeatures
from twotower_serving.index.index import Index
from twotower_serving.index.lists import Eligible
from twotower_serving.retrieval import batch
from twotower_serving.retrieval.feast_features import FeastFeatures, batch_features
from twotower_serving.retrieval.frame_encoding import to_frame
from twotower_serving.retrieval.online_features import OnlineFeatures
from twotower_serving.retrieval.query_embedding import EmbeddedRequests
from twotower_serving.retrieval.request_encoding import (
    encode_request,
    encode_time_and_place,
    trial_events,
)
from twotower_serving.retrieval.requests import (
    EmbedRequest,
    RankRequest,
    RecommendRequest,
    RequestContext,
    SimilarRequest,
    TrialEvent,
)
from twotower_serving.retrieval.responses import (
    Degradation,
    Feed,
    Item,
    Vectors,
    listed,
    request_id,
)
from twotower_serving.retrieval.search import MemorySearch, MilvusSearch

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _PreparedRequest:
    embedded: EmbeddedRequests
    users: UserFeatures
    degraded: list[Degradation]


class Retriever:
    """Answers requests from one index, in any thread. Close it, or use it in a `with` block."""

    def __init__(
        self,
        spec: Spec,
        settings: Settings,
        index: Index,
        search: SearchMode,
        features: OnlineFeatures | None = None,
    ) -> None:
        self.spec, self.index, self.signature = spec, index, index.release.signature
        self.features = features or OnlineFeatures(spec, settings)
        self.users, self._owns_features = self.features.users, features is None
        self._overlay: tuple[frozenset[str], Bools] = (frozenset(), index.catalogue.available)
        self._hold = index.hold()
        self.search = MilvusSearch(index) if search == "milvus" else MemorySearch(index)
        self.feast = (
            FeastFeatures(spec, settings, self.signature) if self.signature.users.feast else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.search.close()
        self._hold.close()
        if self.feast:
            self.feast.close()
        if self._owns_features:
            self.features.close()

    def recommend(self, request: RecommendRequest) -> Feed:
        """The best `k` items in reach, or all there are."""
        available = self.available()
        prepared = self._prepare(request, request.user_id, request.only_new)
        embedded, excluded = prepared.embedded, self._excluded(request, prepared.users)
        if embedded.lost[0]:
            if "features" in prepared.degraded:
                raise TwotowerError("Users' places cannot be looked up now. Give `lat` and `lon`.")
            raise InputError(f"Give `lat` and `lon`: no place of `{request.user_id}` is known.")
        eligible = Eligible(self.index.catalogue, embedded.requests, available, excluded)
        feeds, as_meant = self.search.find(eligible, embedded.queries, request.k)
        if not as_meant:
            prepared.degraded.append("milvus")
        return self._feed(request, prepared, feeds.rows, feeds.score, feeds.km)

    def rank(self, request: RankRequest) -> Feed:
        """The given items in order of score, each marked as in reach or not."""
        catalogue, available = self.index.catalogue, self.available()
        prepared = self._prepare(request, request.user_id, request.only_new)
        queries = prepared.embedded.queries
        rows = np.setdiff1d(self._rows(request.item_ids), self._excluded(request, prepared.users))
        near = reach(catalogue, prepared.embedded.requests, rows, available)
        inner = queries.vectors @ self.index.items.vectors[rows].T
        scores = score(queries, inner, near.km, rows)[0]
        km = np.full(len(rows), np.nan, np.float32) if near.km is None else near.km[0]
        best = np.argsort(-scores, kind="stable")[: request.k]

        feed = self._feed(request, prepared, rows[best], scores[best], km[best])
        for item, in_reach in zip(feed["items"], near.mask[0, best].tolist(), strict=True):
            item["in_reach"] = in_reach
        feed["unknown"] = self.unknown(request.item_ids)
        return feed

    def similar(self, request: SimilarRequest) -> Feed:
        """The items whose vectors make the smallest angle with one item's."""
        catalogue, (row,) = self.index.catalogue, self._known_rows([request.item_id])
        if request.lat is None:  # It is then a question about the catalogue, not about a moment.
            catalogue = replace(catalogue, hours=None)
        place = encode_time_and_place(request, self.signature.timezone)
        eligible = Eligible(catalogue, place, self.available(), np.array([row]))
        feeds = self.search.similar(eligible, row, request.k)
        items = listed(self._ids[feeds.rows].tolist(), feeds.score, feeds.km)
        if request.explain:
            self._label(items, feeds.rows)
        return self._answer(items, [] if self.features.working else ["features"])

    def embed(self, request: EmbedRequest) -> Vectors:
        """The towers' vectors, in the space of the published embeddings."""
        exported = self.index.release.exported
        answer = Vectors(release=self.index.version, request_id=request_id(), degraded=[])
        if request.user_id is not None:
            prepared = self._prepare(request, request.user_id, seen=False)
            answer["degraded"] = prepared.degraded
            answer["vector"] = exported(prepared.embedded.queries.vectors)[0].tolist()
        if request.item_ids is not None:
            vectors = exported(self.index.items.vectors[self._known_rows(request.item_ids)])
            pairs = zip(request.item_ids, vectors.tolist(), strict=True)
            answer["items"] = [{"id": item, "vector": vector} for item, vector in pairs]
        return answer

    def recommend_batch(
        self, requests: pl.DataFrame | pd.DataFrame, k: int, only_new: bool = False
    ) -> pl.DataFrame:
        """See `batch.recommend`. It is always exact, in this process, and never degraded."""
        return pl.concat(self.recommend_in_parts(requests, k, only_new))

    def recommend_in_parts(
        self, requests: pl.DataFrame | pd.DataFrame, k: int, only_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        """The rows of `recommend_batch`, some at a time, for more than fit in memory."""
        available = self._without(self.features.journal.closed())
        frame = to_frame(requests)
        return batch.recommend(
            self.index, self.users, self._feast_of_batch, available, frame, k, only_new
        )

    def available(self) -> Bools:
        """For each catalogue row: it is available in the snapshot, and not closed since."""
        return self._without(self.features.closed())

    def unknown(self, item_ids: Iterable[str]) -> list[str]:
        """Those of some ids that are not in the catalogue."""
        return [item for item in item_ids if item not in self.index.catalogue.row_of]

    def warm_up(self) -> None:
        """Pay now for all that the first request would otherwise pay for."""
        catalogue = self.index.catalogue
        _ = catalogue.row_of, catalogue.id_rank
        spread = catalogue.items.select("id", "lat", "lon")[catalogue.cells.offsets[:-1]]
        zones = zones_at(spread["lat"].to_numpy(), spread["lon"].to_numpy(), catalogue.timezone)
        local_minutes(np.zeros(len(spread), np.int64), *zones)
        item, lat, lon = spread.row(0)
        trial = [TrialEvent(item_id=item)]
        self.recommend(RecommendRequest(user_id=request_id(), lat=lat, lon=lon, trial=trial))

    def _prepare(self, request: RequestContext, user_id: str, seen: bool) -> _PreparedRequest:
        index = self.index
        requests = encode_request(request, self.spec, self.signature, index.catalogue)
        trial = trial_events(request, user_id, int(requests.time[0]), self.spec, self.signature)
        until = requests.time if request.time else requests.time + CLOCK_SKEW
        found = self.features.user(user_id, until, index, seen, trial)
        users = UserFeatures.cold(1) if found is None else found
        degraded: list[Degradation] = ["features"] if found is None else []
        if self.feast and not self.features.is_erased(user_id):
            values = self.feast.user(user_id, requests.time, until)
            if values is None or values.too_new[0]:
                degraded.append("feast")
            if values:
                users = replace(users, profile={**users.profile, **values.columns})
        embedded = EmbeddedRequests.of(index.release, index.catalogue, index.items, requests, users)
        return _PreparedRequest(embedded, users, degraded)

    def _feast_of_batch(self, ids: pl.Series, time: Ints, until: Ints) -> dict[str, pl.Series]:
        if self.feast:
            ids = ids.set(self.features.journal.erased(ids), None)
        return batch_features(self.spec, self.index.settings, self.signature, ids, time, until)

    def _excluded(self, request: RecommendRequest, users: UserFeatures) -> Ints:
        excluded = self._rows(request.exclude or ())
        return np.append(excluded, users.seen[1]) if users.seen else excluded

    def _feed(
        self,
        request: RecommendRequest,
        prepared: _PreparedRequest,
        rows: Ints,
        scores: Floats,
        km: Floats,
    ) -> Feed:
        items = listed(self._ids[rows].tolist(), scores, km)
        if request.explain:
            self._label(items, rows)
            order = np.argsort(rows)
            parts = score_parts(
                prepared.embedded.queries, self.index.items, km[None, order], rows[order]
            )
            columns = np.vstack([parts.taste, parts.popularity, parts.distance, parts.repeat])
            for at, (taste, popular, near, repeat) in zip(order, columns.T.tolist(), strict=True):
                items[at]["parts"] = {
                    "taste": taste,
                    "popularity": popular,
                    "distance": near,
                    "repeat": repeat,
                }
        feed = self._answer(items, prepared.degraded)
        feed["cold"] = not len(prepared.users.history.item)
        return feed

    def _answer(self, items: list[Item], degraded: list[Degradation]) -> Feed:
        version = self.index.version
        return Feed(release=version, request_id=request_id(), degraded=degraded, items=items)

    def _label(self, items: list[Item], rows: Ints) -> None:
        for item, label in zip(items, self.index.catalogue.items["label"][rows], strict=True):
            item["label"] = label

    def _without(self, closed: frozenset[str]) -> Bools:
        known, available = self._overlay
        if closed is not known:
            available = self.index.catalogue.available.copy()
            available[self._rows(closed)] = False
            self._overlay = closed, available
        return available

    def _rows(self, ids: Iterable[str]) -> Ints:
        """The rows of those that are in the catalogue."""
        catalogue = self.index.catalogue
        return np.array([catalogue.row_of[id] for id in ids if id in catalogue.row_of], np.int64)

    def _known_rows(self, ids: list[str]) -> Ints:
        if unknown := self.unknown(ids):
            raise InputError(f"The item `{unknown[0]}` is not in the catalogue.")
        return self._rows(ids)

    @cached_property
    def _ids(self) -> np.ndarray:
        return self.index.catalogue.ids.to_numpy()
