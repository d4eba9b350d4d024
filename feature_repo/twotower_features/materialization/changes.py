"""What an update of a view has to compute, and what comes of that for one range of entities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import BaseModel

from twotower_core.arrays import Bools
from twotower_core.runtime.executor import Executor, in_process
from twotower_features.materialization.rows import Rows
from twotower_features.user_ranges import EVERYONE, UserRange
from twotower_features.views import View


class Basis(BaseModel, frozen=True):
    """What a view's rows were computed from."""

    recipe: str  # With another, any row may differ.
    commit: int = 0  # The event store's.
    retractions: str = ""  # Their digest.


@dataclass(frozen=True)
class Computation:
    view: View
    rows: Callable[..., Rows]  # Of a range, and of what `inputs` gives for it.
    ranges: Sequence[UserRange] = (EVERYONE,)
    is_partial: bool = False  # Entities outside the ranges are known not to have changed.
    basis: Basis | None = None
    executor: Executor = in_process
    inputs: Callable[[UserRange], tuple[object, ...]] = lambda _: ()  # It is called here.


@dataclass(frozen=True)
class Changes:
    """Some rows of a view, and the entities that it has lost."""

    ids: pl.Series
    digests: pl.Series
    features: pl.DataFrame
    changed: Bools  # Whether each row is new, or other than it was.
    removed: pl.Series
    checksum: int  # What they do to the view's.


def changes(
    compute: Callable[..., Rows], everything: bool, before: pl.DataFrame, *arguments: object
) -> Changes:
    """The rows that differ from the keys and digests of `before`, or `everything`."""
    rows, (keys, digests) = compute(*arguments), before
    changed = ~rows.digests.is_in(digests.implode()).to_numpy()
    outdated = keys.filter(~digests.is_in(rows.digests.implode()))
    removed = outdated.filter(~outdated.is_in(rows.ids.implode())) if len(outdated) else outdated
    at = np.flatnonzero(changed | everything)
    features = rows.build(at) if len(at) else pl.DataFrame(schema=rows.view.features)
    checksum = checksum_of(digests) ^ checksum_of(rows.digests)
    return Changes(rows.ids[at], rows.digests[at], features, changed[at], removed, checksum)


def checksum_of(digests: pl.Series) -> int:
    return int(np.bitwise_xor.reduce(digests.to_numpy()))
