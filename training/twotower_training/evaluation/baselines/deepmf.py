"""The baseline that one global model replaces: a Deep Matrix Factorization for each area.

As in Xue et al. (2017), one network reads a user's row of the interaction matrix, another reads an
item's column, and the score is their cosine. The loss here is a softmax over the area's items. A
user's row is rebuilt from their history at each request, so it knows as much as our model does.
"""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from twotower_core.arrays import Floats, Ints
from twotower_core.data.areas import areas_at
from twotower_core.data.market import Market
from twotower_core.data.sessions import Sessions
from twotower_core.geo.distance import to_points
from twotower_core.ragged import owners_of
from twotower_core.ranking import Feeds, rank_by
from twotower_core.runtime.progress import Progress, unwatched
from twotower_training.evaluation.metrics import DEPTH
from twotower_training.evaluation.results import DEEPMF

_HIDDEN, _DIMENSIONS = 128, 64
_TEMPERATURE = 0.1
_LEARNING_RATE = 0.003
_STEPS_PER_EPOCH = 8
_PAIRS_PER_STEP = 1 << 24
_MAX_EPOCHS, _PATIENCE = 100, 5
_VALIDATION_SHARE, _VALIDATION_EVENTS = 0.1, 2000
_HISTORY = 2000
_UNKNOWN_ITEM = -2.0  # Below any cosine.
_TIE_BREAK = 1e-4  # Popularity orders the feed of a user whom the area has not seen.


class _Tower(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = nn.EmbeddingBag(inputs, _HIDDEN, mode="sum", include_last_offset=True)
        nn.init.normal_(self.first.weight, std=0.01)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(_HIDDEN, _DIMENSIONS, bias=False))

    def forward(self, counts: csr_array) -> Tensor:
        columns, offsets = (torch.from_numpy(a).long() for a in (counts.indices, counts.indptr))
        hidden = self.first(columns, offsets, torch.from_numpy(counts.data).log1p())
        return nn.functional.normalize(self.rest(hidden))


class _Network(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.user, self.item = _Tower(items), _Tower(users)
        self.optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)

    def learn(self, counts: csr_array) -> None:
        """One epoch over the users of `[users, items]`."""
        users, items = counts.shape
        columns = counts.T.tocsr()
        steps = max(_STEPS_PER_EPOCH, users * items // _PAIRS_PER_STEP)
        for batch in torch.randperm(users).chunk(steps):
            rows = counts[batch.numpy()]
            logits = (self.user(rows) / _TEMPERATURE) @ self.item(columns).T
            chosen = logits.log_softmax(1)[owners_of(rows.indptr), rows.indices]
            self.optimizer.zero_grad()
            (-chosen @ torch.from_numpy(rows.data).log1p() / len(batch)).backward()
            self.optimizer.step()

    @torch.no_grad()
    def ndcg(self, counts: csr_array, user: Ints, item: Ints) -> float:
        """How high it places some later events."""
        items, gain = self.item(counts.T.tocsr()), 0.0
        for part in np.array_split(np.arange(len(user)), _STEPS_PER_EPOCH):
            scores = self.user(counts[user[part]]) @ items.T
            place = (scores >= scores[np.arange(len(part)), item[part], None]).sum(1)
            gain += float((1 / torch.log2(place + 1)).sum())
        return gain / len(user)


@dataclass(frozen=True)
class _AreaModel:
    network: _Network
    rows: Ints  # The catalogue rows with events in the area, ascending.
    vectors: Floats
    popularity: Floats

    @classmethod
    def fit(cls, user: Ints, row: Ints, weight: Floats) -> Self:
        """From events, oldest first. The newest pick the number of epochs, and are then learned."""
        users, user = np.unique(user, return_inverse=True)
        rows, item = np.unique(row, return_inverse=True)
        cut = int(len(user) * (1 - _VALIDATION_SHARE))
        early, everything = (
            csr_array((weight[:end], (user[:end], item[:end])), shape=(len(users), len(rows)))
            for end in (max(cut, 1), len(user))
        )
        later = np.arange(cut, len(user), 1 + (len(user) - cut) // _VALIDATION_EVENTS)

        network = _Network(len(users), len(rows))
        best, best_epoch, state = -1.0, 0, network.state_dict()
        for epoch in range(_MAX_EPOCHS):
            network.learn(early)
            if (ndcg := network.ndcg(early, user[later], item[later])) > best:
                best, best_epoch, state = ndcg, epoch, copy.deepcopy(network.state_dict())
            elif epoch - best_epoch >= _PATIENCE:
                break
        network.load_state_dict(state)
        for _ in range(1 + best_epoch // 4):
            network.learn(everything)
        vectors = network.item(everything.T.tocsr()).detach().numpy()
        return cls(network, rows, vectors, np.log1p(everything.sum(axis=0)))

    @torch.no_grad()
    def scores(self, counts: csr_array, rows: Ints) -> Floats:
        """`[users, rows]`, from the users' counts of every catalogue row."""
        item = np.minimum(self.rows.searchsorted(rows), len(self.rows) - 1)
        cosine = self.network.user(counts[:, self.rows]).numpy() @ self.vectors[item].T
        scores: Floats = cosine + _TIE_BREAK * self.popularity[item]
        return np.where(self.rows[item] == rows, scores, _UNKNOWN_ITEM)


@dataclass(frozen=True)
class DeepMF:
    market: Market
    models: dict[str, _AreaModel]

    @classmethod
    def fit(cls, market: Market, split: int, progress: Progress = unwatched) -> Self:
        """It has a weight for each user, so it holds the whole log."""
        log = market.whole.gather(1).log
        past = np.flatnonzero((log.time < split) & (log.weight > 0))
        past = past[np.argsort(log.time[past], kind="stable")]
        area = areas_at(market.catalogue, to_points(log.lat[past], log.lon[past]))
        by_area = (
            area.to_frame().with_columns(event=past).group_by("area").agg("event").sort("area")
        )
        user, models = owners_of(log.offsets), dict[str, _AreaModel]()
        torch.manual_seed(market.spec.training.seed)
        for name, events in zip(by_area["area"], by_area["event"], strict=True):
            progress(len(models), by_area.height, f"DeepMF for {name}")
            at = events.to_numpy()
            models[name] = _AreaModel.fit(user[at], log.item[at], log.weight[at])
        return cls(market, models)

    @property
    def parameters(self) -> int:
        return sum(p.numel() for model in self.models.values() for p in model.network.parameters())

    def __call__(self, sessions: Sessions) -> dict[str, Feeds]:
        catalogue = self.market.catalogue
        history = sessions.history(self.market.log, _HISTORY)
        counts = csr_array(
            (history.weight, (owners_of(history.offsets), history.item)),
            shape=(len(sessions), len(catalogue)),
        )
        area = areas_at(catalogue, sessions.requests.points).to_numpy()

        def scorer(at: Ints, rows: Ints, km: Floats | None) -> Floats:
            scores = np.full((len(at), len(rows)), _UNKNOWN_ITEM, np.float32)
            for name in self.models.keys() & set(area[at]):
                here = area[at] == name
                scores[here] = self.models[name].scores(counts[at[here]], rows)
            return scores

        return {DEEPMF: rank_by(scorer, catalogue, sessions.requests, DEPTH)}
