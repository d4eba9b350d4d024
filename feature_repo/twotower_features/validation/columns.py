"""A column in a few figures, and the ways in which one can break."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import hypot, log10
from typing import Self

import polars as pl
from pydantic import BaseModel, Field

from twotower_core.data.feature_kinds import KINDS
from twotower_core.spec import tables
from twotower_core.spec.signature import KindName
from twotower_features.ingest.tables.columns import dataset_columns
from twotower_features.ingest.values.codes import stable_hash
from twotower_features.validation.samples import owners

SHRUNK = "has not shrunk in scale"
UNIFORM = "has not become one value"
REPLACED = "still has its usual values"

SEVERAL = 5  # Owners. What fewer have is neither evidence, nor ours to keep.
_EVIDENCE = 10  # With fewer to be expected, finding none may be chance.
_COMMON_VALUES = 20
_RARE = 0.02  # A column as rare as this may come and go.
_MOST_RESCALED = 5
_STANDARD_ERRORS = 4
_MOST_VARIETY_LOST = 0.9
_MOST_REPLACED = 2 / 3

_KINDS: dict[str, KindName] = {"value": "number", "radius_km": "number", "query": "text"}


def optional_columns(section: tables.Table) -> dict[str, KindName | None]:
    """The optional columns of a `Dataset` that a section fills, with the kind of their values."""
    side_tables = [key for key in ("hours", "groups") if getattr(section, key, None)]
    kinds = _KINDS | section.feature_columns
    return {name: kinds.get(name) for name in [*dataset_columns(section), *side_tables]}


@dataclass(frozen=True)
class Change:
    """How far a column has moved in one respect. Past the limit, it is broken."""

    respect: str  # It completes a sentence about the column.
    size: float
    limit: float
    detail: str


class ColumnSummary(BaseModel):
    """Figures over many owners, from which no user's value can be read."""

    kind: KindName | None = None
    rows: int
    filled: float  # The share of cells with a value.
    entries: float | None = None  # For each row: the length of a list, or else `filled`.
    holders: int = 0  # The owners with a value.
    variety: float = 0  # The share of values that are not the commonest.
    magnitude: tuple[float, float] | None = None  # The mean of log10 |x|, and its standard error.
    common: dict[int, int] = {}  # The holders of the commonest tokens, by their hashes.
    tokens: set[int] = Field(default=set(), exclude=True)

    @classmethod
    def of(cls, table: pl.DataFrame, name: str, kind: KindName | None) -> Self:
        rows = pl.DataFrame({"owner": owners(table), "value": table[name]}).drop_nulls()
        values, height = rows["value"], max(table.height, 1)
        is_list = values.dtype == pl.List
        summary = cls(
            kind=kind,
            rows=table.height,
            filled=len(values) / height,
            entries=(int(values.list.len().sum()) if is_list else len(values)) / height,
            holders=rows["owner"].n_unique(),
        )
        if kind is None or summary.holders < SEVERAL:
            return summary
        whole = values.list.sort().list.join("|") if is_list else values
        summary.variety = 1 - whole.unique_counts().sort()[-1] / len(whole)
        if kind == "number":
            summary.magnitude = _magnitude(rows)
        else:
            summary.common, summary.tokens = _tokens(rows, kind)
        return summary

    def changes_to(self, now: Self, most_emptied: float) -> Iterator[Change]:
        """The respects in which there is enough evidence to compare the two."""
        if self.filled >= _RARE and self.filled * min(self.rows, now.rows) >= _EVIDENCE:
            detail = f"found {now.filled:.0%} filled, and it was {self.filled:.0%}"
            yield Change("has not gone empty", 1 - now.filled / self.filled, most_emptied, detail)
        if self.kind != now.kind or now.holders < SEVERAL:
            return
        if self.magnitude and now.magnitude:
            (before, error), (after, error_now) = self.magnitude, now.magnitude
            limit = max(log10(_MOST_RESCALED), _STANDARD_ERRORS * hypot(error, error_now))
            detail = f"its values are typically {10 ** (after - before):,.4g} times what they were"
            respect = "has not grown in scale" if after >= before else SHRUNK
            yield Change(respect, abs(after - before), limit, detail)
        if self.variety >= 0.1 and self.variety * min(self.holders, now.holders) >= _EVIDENCE:
            detail = (
                f"{1 - now.variety:.0%} of its values are alike, and {1 - self.variety:.0%} were"
            )
            lost = 1 - now.variety / self.variety
            yield Change(UNIFORM, lost, _MOST_VARIETY_LOST, detail)
        held = sum(self.common.values())
        if len(self.common) > 1 and min(held, now.holders) >= 2 * _EVIDENCE:
            gone = sum(count for token, count in self.common.items() if token not in now.tokens)
            detail = f"{gone / held:.0%} of its commonest values no longer occur"
            yield Change(REPLACED, gone / held, _MOST_REPLACED, detail)


def _magnitude(rows: pl.DataFrame) -> tuple[float, float] | None:
    size = pl.col("value").abs().log10()
    mean, spread, holders = (
        rows.filter(pl.col("value") != 0)
        .select(mean=size.mean(), spread=size.std(), holders=pl.col("owner").n_unique())
        .row(0)
    )
    return (round(mean, 2), round(spread / holders**0.5, 3)) if holders >= SEVERAL else None


def _tokens(rows: pl.DataFrame, kind: KindName) -> tuple[dict[int, int], set[int]]:
    """The holders of the commonest tokens, and every token, as hashes of 24 bits."""
    at, tokens = KINDS[kind].tokens(rows["value"])
    pairs = pl.DataFrame({"owner": rows["owner"].gather(at), "token": tokens})
    counts = pairs.group_by("token").agg(holders=pl.col("owner").n_unique())
    counts = counts.with_columns(token=stable_hash(counts["token"]) % 2**24)
    common = counts.filter(pl.col("holders") >= SEVERAL).sort("holders", "token", descending=True)
    return dict(common.head(_COMMON_VALUES).rows()), set(counts["token"].to_list())
