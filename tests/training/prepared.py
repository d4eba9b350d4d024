import weakref
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from twotower_core.release_manifest import Ablation
from twotower_training.batches import BatchPlan
from twotower_training.examples.dataset import Examples
from twotower_training.examples.preparation import prepare


def examples_of(market, split, ablation=None, warm_start=None):
    """Their folder lasts as long as they do."""
    scratch = TemporaryDirectory()
    folder = Path(scratch.name, "examples")
    prepare(market, split, folder, ablation=ablation or Ablation(), warm_start=warm_start)
    examples = Examples.load(folder)
    weakref.finalize(examples.start.towers, scratch.cleanup)
    return examples


def whole_period(examples, period):
    (block,) = (each for each in examples.blocks if each.period == period)
    return BatchPlan(block, range(block.sessions[0]), np.arange(block.sessions[0]))


def in_market(examples, plan, market):
    """A batch's sessions as the market has them, found by their first events."""

    def first_events(sessions, log):
        first = sessions.events[sessions.offsets[:-1]]
        before = sessions.history_end - log.offsets[sessions.user]
        columns = {
            name: getattr(log, name)[first] for name in ("time", "item", "lat", "lon", "weight")
        }
        return pl.DataFrame(columns | {"group": sessions.requests.group, "is_new": before == 0})

    block, every = examples.block(plan.block), first_events(market.sessions, market.log)
    ours = first_events(block.sessions.take(plan.rows), block.log)
    every = every.with_row_index().unique(ours.columns, keep="first")
    found = ours.join(every, ours.columns, maintain_order="left")
    assert len(found) == len(ours)
    return market.sessions.take(found["index"].cast(pl.Int64).to_numpy())
