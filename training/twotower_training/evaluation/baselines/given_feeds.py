"""Recommendations made by some other system, as a method that can be scored beside ours."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.market import Market
from twotower_core.data.sessions import Sessions
from twotower_core.ragged import offsets_of, owners_of, ranges
from twotower_core.ranking import Feeds
from twotower_training.evaluation.ground_truth import reach_of_lists

GIVEN = "current feed"


@dataclass(frozen=True)
class GivenFeeds:
    """Another system's feeds. A session gets its user's newest from at or before its start.

    Items out of its reach are skipped and those below move up, as they do in our own feeds.
    """

    market: Market
    feeds: pl.DataFrame  # `user`, `time`, and the `start` and `length` of a run of `rows`; by time.
    rows: Ints

    @classmethod
    def of(cls, market: Market, listed: pl.DataFrame) -> Self:
        """From `user`, `time` (microseconds) and catalogue `row`, with better rows earlier."""
        listed = listed.unique(["user", "time", "row"], keep="first", maintain_order=True)
        listed = listed.sort("time", "user", maintain_order=True).with_row_index("start")
        feeds = listed.group_by("time", "user", maintain_order=True).agg(
            pl.col("start").first().cast(pl.Int64), length=pl.len().cast(pl.Int64)
        )
        return cls(market, feeds, listed["row"].cast(pl.Int64).to_numpy())

    def in_force(self, user: pl.Series, time: Ints) -> pl.DataFrame:
        """The `start` and `length` of the feed at each moment; both are 0 where there is none."""
        asked = pl.DataFrame({"user": user, "time": time}).with_row_index().sort("time")
        found = asked.join_asof(self.feeds, on="time", by="user", check_sortedness=False)
        return found.sort("index").select("start", "length").fill_null(0)

    def __call__(self, sessions: Sessions) -> dict[str, Feeds]:
        user = self.market.log.user_ids.gather(sessions.user)
        start, length = self.in_force(user, sessions.requests.time).to_numpy().T
        offsets, rows = offsets_of(length), self.rows[ranges(start, length)]
        near, km = reach_of_lists(self.market.catalogue, sessions.requests, offsets, rows)
        kept = offsets_of(np.bincount(owners_of(offsets)[near], minlength=len(sessions)))
        return {GIVEN: Feeds(kept, rows[near], np.zeros(kept[-1], np.float32), km[near])}
