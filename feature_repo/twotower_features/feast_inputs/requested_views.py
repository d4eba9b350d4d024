"""The feature views that `feast` names, checked against the registry, and their types in ours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import polars as pl
from feast import FeatureView, types
from feast.base_feature_view import BaseFeatureView

from twotower_core.data.feature_kinds import KINDS, TAG_SEPARATORS
from twotower_core.errors import InputError, suggestion
from twotower_core.spec.signature import EntityInputs, KindName

_SCALARS: dict[Any, pl.DataType] = {
    types.String: pl.String(),
    types.Int32: pl.Int32(),
    types.Int64: pl.Int64(),
    types.Float32: pl.Float32(),
    types.Float64: pl.Float64(),
    types.Bool: pl.Boolean(),
}
_AS_IN_PYTHON: dict[pl.DataType, pl.DataType] = {
    pl.Float32(): pl.Float64(),
    pl.List(pl.Float32()): pl.List(pl.Float64()),
}
_KEY_TYPES = (types.String, types.Int32, types.Int64)
_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class RequestedFeature:
    name: str  # In its view.
    column: str  # As an input of the model.
    kind: KindName
    dtype: pl.DataType  # As the view declares it.

    def normalized(self, values: pl.Series) -> pl.Series:
        """A column as a `Dataset` holds it, at the precision that the online store has."""
        kind, values = KINDS[self.kind], values.cast(self.dtype).alias(self.column)
        values = values.cast(_AS_IN_PYTHON.get(self.dtype, self.dtype))
        if self.kind != "tags" or self.dtype != pl.String:
            return kind.column(values).alias(self.column)
        # Text is cut at its column's commonest separator, and a request has only its own value.
        text = pl.col(self.column)
        marks = [text.str.contains(each, literal=True).alias(each) for each in TAG_SEPARATORS]
        return values.to_frame().select(text.map_batches(kind.column, kind.dtype).over(marks))[:, 0]

    def column_of(self, values: list[Any]) -> pl.Series:
        """`normalized` for Python values. A request's single one takes the quicker way."""
        if len(values) != 1:
            return self.normalized(pl.Series(values, dtype=self.dtype))
        kind, (value,) = KINDS[self.kind], values
        return pl.Series(self.column, [None if value is None else kind.value(value)], kind.dtype)


@dataclass(frozen=True)
class RequestedView:
    definition: FeatureView
    features: tuple[RequestedFeature, ...]

    @property
    def key(self) -> str:
        return self.definition.entity_columns[0].name

    @property
    def key_dtype(self) -> pl.DataType:
        return _SCALARS[self.definition.entity_columns[0].dtype]

    @property
    def ttl(self) -> int | None:
        """How many microseconds a value lasts, or None if for ever."""
        ttl = self.definition.ttl
        return ttl // timedelta(microseconds=1) if ttl else None

    def key_of(self, id: str) -> str | int | None:
        """An id as a value of the join key, or None if it cannot be one: `007` is not 7."""
        if self.key_dtype == pl.String:
            return id
        limit = 2**31 if self.key_dtype == pl.Int32 else 2**63
        return int(id) if _INTEGER.fullmatch(id) and -limit <= int(id) < limit else None


def requested_views(
    registered: Mapping[str, BaseFeatureView], inputs: EntityInputs, where: str
) -> list[RequestedView]:
    """The views and features of `inputs.feast`, or an `InputError` about one that is unfit."""
    assert inputs.feast
    by_view: dict[str, list[RequestedFeature]] = {}
    definitions = {}
    for (reference, kind), column in zip(
        inputs.feast.features.items(), inputs.feast_columns, strict=True
    ):
        view, name = reference.split(":")
        if view not in definitions:
            definitions[view] = _usable(registered, view, inputs.feast.key, where)
        dtype = _dtype(definitions[view], name, kind, where)
        by_view.setdefault(view, []).append(RequestedFeature(name, column, kind, dtype))
    return [RequestedView(definitions[view], tuple(each)) for view, each in by_view.items()]


def _usable(
    registered: Mapping[str, BaseFeatureView], name: str, key: str, where: str
) -> FeatureView:
    if name not in registered:
        hint = suggestion(name, registered) or " Check `repo`, and run `feast apply` there."
        raise InputError(f"`{where}.features`: the registry has no view `{name}`.{hint}")
    view, it = registered[name], f"`{where}.features`: the view `{name}`"
    if not isinstance(view, FeatureView) or _is_computed(view):
        raise InputError(
            f"{it} is computed on demand or while it is materialized, so its source does not hold "
            "its past values. Write them to a table, and name a plain feature view of that."
        )
    if not (view.online and view.enabled):
        raise InputError(f"{it} is disabled or has `online=False`, so it cannot be served.")
    keys = [column.name for column in view.entity_columns]
    if keys != [key]:
        remedy = f"Set `{where}.key` to that." if len(keys) == 1 else "It must have one join key."
        raise InputError(f"{it} is joined on `{'`, `'.join(keys)}`, not on `{key}`. {remedy}")
    if (dtype := view.entity_columns[0].dtype) not in _KEY_TYPES:
        raise InputError(f"{it} has a key of type {dtype}. It must be a String, Int32 or Int64.")
    return view


def _is_computed(view: FeatureView) -> bool:
    spec = view.to_proto().spec
    return (
        bool(spec.HasField("feature_transformation") or getattr(view, "aggregations", None))
        or view.batch_source is None
    )


def _dtype(view: FeatureView, name: str, kind: KindName, where: str) -> pl.DataType:
    declared = {feature.name: feature.dtype for feature in view.features}
    if name not in declared:
        hint = suggestion(name, declared) or f" It has {', '.join(declared)}."
        raise InputError(f"`{where}.features`: the view `{view.name}` has no `{name}`.{hint}")
    given, it = declared[name], f"`{where}.features`: `{view.name}:{name}`"
    fitting: tuple[KindName, ...]
    if isinstance(given, types.Array) and given.base_type in _SCALARS:
        dtype: pl.DataType = pl.List(_SCALARS[given.base_type])
        fitting = ("tags",)
    elif given in _SCALARS:
        dtype = _SCALARS[given]
        fitting = ("category", "tags", "text") if dtype == pl.String else ("number", "category")
    else:
        raise InputError(
            f"{it} has the type {given}. The model reads strings, numbers, booleans and arrays of "
            "them."
        )
    if kind not in fitting:
        raise InputError(
            f"{it} has the type {given}, which cannot be read as `{kind}`. "
            f"Make it `{'` or `'.join(fitting)}`."
        )
    return dtype
