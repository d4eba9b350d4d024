"""From feature columns to what the towers read: weighted rows of one table, and plain vectors.

An id, a category, a tag and a word each own a row. A number is shared between the rows of the
two quantiles around it. An empty cell, or a value that training never saw, adds nothing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self, cast

import numpy as np
import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.data.columns import label_column
from twotower_core.data.feature_kinds import CATEGORY, KINDS, NUMBER, TEXT, WORDS, FeatureKind
from twotower_core.errors import InputError, suggestion
from twotower_core.model.encoders import TEXT_MODEL, run_encoder
from twotower_core.ragged import offsets_of, take_rows
from twotower_core.spec.signature import Signature

Columns = Mapping[str, pl.Series]

ITEM_ID, USER_ID = "id", "user"  # Only an ablation, which is never registered, has the second.
LEAST_USERS = 3  # A release outlives erasures, so it keeps no value that could identify a user.

_QUANTILES = np.linspace(0, 1, 9)
_FEW = 256


@dataclass(frozen=True)
class Encoded:
    """The features of some items or requests, as the towers read them."""

    offsets: Ints
    tokens: Ints  # Ragged: rows of the table.
    weights: Floats
    dense: Floats  # [entities, Vocabulary.width]

    def take(self, rows: Ints) -> Self:
        offsets, at = take_rows(self.offsets, rows)
        return type(self)(offsets, self.tokens[at], self.weights[at], self.dense[rows])


@dataclass(frozen=True)
class Vocabulary:
    """The feature values that a model knows, and the table row of each."""

    signature: Signature
    # The sorted values of each column, in the order of the table's rows. All text is `WORDS`.
    known: Mapping[str, pl.Series]
    # For each encoder, the `value` and `vector` of what it has encoded, so that it is done once.
    cached: Mapping[str, pl.DataFrame]

    @classmethod
    def fit(
        cls, signature: Signature, columns: Columns, users: Ints, earlier: Self | None = None
    ) -> Self:
        """Learn the values of items, and those of requests that several users share.

        `users` has the user of each row of the requests' columns. `earlier` saves encoding again.
        """
        if stray := sorted(signature.model.encoders.keys() - _kinds(signature).keys()):
            hint = suggestion(stray[0], _kinds(signature))
            raise InputError(f"`model.encoders` names `{stray[0]}`, which is no feature.{hint}")
        public = {
            ITEM_ID,
            USER_ID,
            *signature.items.feature_columns,
            *signature.items.feast_columns,
        }
        tokens: dict[str, list[pl.Series]] = {}
        values: dict[str, list[pl.Series]] = {}
        samples: dict[str, pl.Series] = {}
        for name, kind, column in _filled(signature, columns):
            owners = None
            if name not in public:
                pairs = pl.DataFrame({"user": users, "value": column}).drop_nulls().unique()
                owners, column = pairs["user"].to_numpy(), pairs["value"]
            if encoder := _encoder_of(signature, name, kind):
                values.setdefault(encoder, []).append(_shared(column, owners))
                samples[encoder] = column.drop_nulls().head(1)
            elif kind is NUMBER:
                tokens[name] = [_quantiles(column.drop_nulls().to_numpy(), owners)]
            else:
                rows, found = kind.tokens(column.unique() if owners is None else column)
                shared = _shared(found, None if owners is None else owners[rows])
                tokens.setdefault(kind.section(name), []).append(shared)
        known = {name: pl.concat(parts).unique().sort() for name, parts in tokens.items()}
        cached = {}
        for encoder, parts in values.items():
            distinct = pl.concat(parts).unique(maintain_order=True)
            encoded = distinct if len(distinct) else samples[encoder]  # This gives the width.
            vectors = _vectors(encoder, encoded, earlier.cached.get(encoder) if earlier else None)
            cached[encoder] = pl.DataFrame({"value": encoded, "vector": vectors}).head(
                len(distinct)
            )
        return cls(signature, {name: each for name, each in known.items() if len(each)}, cached)

    @property
    def rows(self) -> int:
        return sum(map(len, self.known.values()))

    @property
    def width(self) -> int:
        return sum(map(_width, self.cached.values()))

    @cached_property
    def first_row(self) -> dict[str, int]:
        sizes = map(len, self.known.values())
        return dict(zip(self.known, accumulate(sizes, initial=0), strict=False))

    def encode(self, columns: Columns, count: int) -> Encoded:
        """The encoded rows. A column that is missing, or not in the signature, adds nothing."""
        dense = np.zeros((count, self.width), np.float32)
        bags = []
        for name, kind, column in _filled(self.signature, columns):
            section = kind.section(name)
            if encoder := _encoder_of(self.signature, name, kind):
                self._add_vectors(dense, encoder, column)
            elif section in self.known:
                owner, position, weight = (
                    _between(self.known[section], column)
                    if kind is NUMBER
                    else self._look_up(section, *kind.tokens(column))
                )
                bags.append((owner, position + self.first_row[section], weight))
        if not bags:
            return Encoded(np.zeros(count + 1, np.int64), _NO_TOKENS, _NO_WEIGHTS, dense)
        owner, tokens, weights = map(np.concatenate, zip(*bags, strict=True))
        order = owner.argsort(kind="stable")
        offsets = offsets_of(np.bincount(owner, minlength=count))
        return Encoded(offsets, tokens[order], weights[order].astype(np.float32), dense)

    def rows_in(self, other: Self) -> tuple[Ints, Ints]:
        """The table rows of the values that both know: here, and in the other."""
        here, there = [_NO_TOKENS], [_NO_TOKENS]
        for name, values in self.known.items():
            if name in other.known and other.known[name].dtype == values.dtype:
                if values.dtype.is_float():  # Quantiles move: each takes over the nearest.
                    apart = values.to_numpy()[:, None] - other.known[name].to_numpy()
                    position = np.abs(apart).argmin(axis=1)
                else:
                    position = _positions_in(other.known[name], values)
                found = np.flatnonzero(position >= 0)
                here.append(found + self.first_row[name])
                there.append(position[found] + other.first_row[name])
        return np.concatenate(here), np.concatenate(there)

    def renormalized(self) -> Self:
        """The same rows, with each value normalized. Of two that merge, the first stays."""
        known = dict(self.known)
        for name, values in known.items():
            if values.dtype == pl.String and name != WORDS:
                spelled = label_column(values)
                known[name] = spelled.zip_with(spelled.is_first_distinct(), "\0" + values)
        return replace(self, known=known)

    def save(self, folder: Path) -> None:
        known = pl.DataFrame({name: values.implode() for name, values in self.known.items()})
        known.write_parquet(folder / "vocabulary.parquet")
        cached = {name: frame.to_struct().implode() for name, frame in self.cached.items()}
        pl.DataFrame(cached).write_parquet(folder / "encoded.parquet")

    @classmethod
    def load(cls, signature: Signature, folder: Path) -> Self:
        known, cached = (
            {each.name: each[0] for each in pl.read_parquet(folder / name, glob=False)}
            for name in ("vocabulary.parquet", "encoded.parquet")
        )
        return cls(signature, known, {name: each.struct.unnest() for name, each in cached.items()})

    @cached_property
    def _positions(self) -> dict[str, dict[str, int]]:
        """Each value's position, in the sections that a request has needed."""
        return {}

    def _look_up(self, section: str, owner: Ints, tokens: pl.Series) -> tuple[Ints, Ints, Floats]:
        if len(tokens) <= _FEW:  # Polars would spend longer planning than a request may take.
            if (known := self._positions.get(section)) is None:
                values = enumerate(self.known[section])
                known = self._positions[section] = {value: at for at, value in values}
            position: Ints = np.array([known.get(each, -1) for each in tokens.to_list()], np.int64)
        else:
            position = _positions_in(self.known[section], tokens)
        owner, position = owner[position >= 0], position[position >= 0]
        return owner, position, np.bincount(owner)[owner] ** -0.5

    def _add_vectors(self, dense: Floats, encoder: str, column: pl.Series) -> None:
        start = 0
        for name, earlier in self.cached.items():
            if name == encoder:
                vectors = _vectors(encoder, column.drop_nulls(), earlier)
                dense[column.is_not_null().to_numpy(), start : start + _width(earlier)] += vectors
            start += _width(earlier)


def _kinds(signature: Signature) -> dict[str, FeatureKind]:
    columns = signature.feature_columns | signature.feast_columns
    features = {name: KINDS[kind] for name, kind in columns.items()}
    return {ITEM_ID: CATEGORY, USER_ID: CATEGORY, "query": TEXT, **features}


def _filled(signature: Signature, columns: Columns) -> Iterator[tuple[str, FeatureKind, pl.Series]]:
    """The signature's columns that have values. One of another type counts as missing."""
    for name, kind in _kinds(signature).items():
        column = columns.get(name)
        if column is not None and column.dtype == kind.dtype and column.null_count() < len(column):
            yield name, kind, column


def _encoder_of(signature: Signature, name: str, kind: FeatureKind) -> str | None:
    if name not in signature.model.encoders and kind is TEXT and signature.model.text_model:
        return TEXT_MODEL + signature.model.text_model
    return signature.model.encoders.get(name)


def _shared(values: pl.Series, owners: Ints | None) -> pl.Series:
    """The values that `LEAST_USERS` users have; all of them if they belong to no user."""
    if owners is None:
        return values.drop_nulls()
    counts = pl.DataFrame({"value": values, "user": owners}).group_by("value").n_unique()
    return counts.filter(pl.col("user") >= LEAST_USERS)["value"].sort()


def _quantiles(numbers: Floats, owners: Ints | None) -> pl.Series:
    """Quantiles of some numbers. Of users' numbers, each is the mean of several neighbours."""
    if owners is None:
        return pl.Series(np.quantile(numbers, _QUANTILES))
    if len(np.unique(owners)) < LEAST_USERS:
        return pl.Series(dtype=pl.Float64)
    first = np.rint(_QUANTILES * (len(numbers) - LEAST_USERS)).astype(np.int64)
    return pl.Series(np.sort(numbers)[first[:, None] + np.arange(LEAST_USERS)].mean(axis=1))


def _vectors(encoder: str, values: pl.Series, earlier: pl.DataFrame | None) -> Floats:
    wanted = values.to_frame("value")
    new = wanted.unique(maintain_order=True)
    parts = []
    if earlier is not None:
        parts.append(earlier.join(new, on="value", how="semi"))
        new = new.join(parts[0], on="value", how="anti", maintain_order="left")
    if new.height:
        parts.append(new.with_columns(vector=pl.Series(run_encoder(encoder, new["value"]))))
    joined = wanted.join(pl.concat(parts), on="value", maintain_order="left")
    return joined["vector"].to_numpy()


def _width(encoded: pl.DataFrame) -> int:
    return cast(pl.Array, encoded.schema["vector"]).size


def _positions_in(known: pl.Series, values: pl.Series) -> Ints:
    """Each value's position among the known ones, or -1."""
    return values.replace_strict(known, pl.Series(np.arange(len(known))), default=-1).to_numpy()


def _between(known: pl.Series, column: pl.Series) -> tuple[Ints, Ints, Floats]:
    numbers = column.to_numpy()
    owner = np.flatnonzero(~np.isnan(numbers))
    place = np.interp(numbers[owner], known.to_numpy(), np.arange(len(known)))
    below, above = np.floor(place), np.ceil(place)
    weights = np.append(1 - (place - below), place - below)
    return np.tile(owner, 2), np.append(below, above).astype(np.int64), weights


_NO_TOKENS, _NO_WEIGHTS = np.empty(0, np.int64), np.empty(0, np.float32)
