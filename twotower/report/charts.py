"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from twotower_core.arrays import Floats
from twotower_core.data.catalogue import Catalogue
from twotower_core.model.projection import flatten

# The plotting area, in the units of the template's view box.
WIDTH, HEIGHT = 360, 200

COLOURS = ("blue", "amber", "green", "violet", "red", "teal", "pink", "olive")
OTHER = "grey"

_MOST_DOTS = 1200


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    dots: list[Dot]


@dataclass(frozen=True)
class LineChart:
    series: list[Series]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


@dataclass(frozen=True)
class EmbeddingPlot:
    series: list[Series]
    feature: str | None  # The one that the colours stand for.
    shown: int


def line_chart(
    lines: Mapping[str, Mapping[int, float | None]],
    colours: Mapping[str, str],
    *,
    logarithmic: bool = False,
) -> LineChart | None:
    """A line for each name, from x to y. None if there is no finite value to draw."""
    points = {
        name: [(x, y) for x, y in line.items() if y is not None and math.isfinite(y)]
        for name, line in lines.items()
    }
    if not any(points.values()):
        return None
    xs, ys = zip(*(point for line in points.values() for point in line), strict=True)
    x_ticks = [1, 10, 100, max(xs)] if logarithmic else _ticks(0, max(xs))
    y_ticks = _ticks(min(ys), max(ys))
    stretch = math.log if logarithmic else float

    def left(x: float) -> float:
        return round(WIDTH * stretch(x) / stretch(x_ticks[-1]), 1)

    def top(y: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]), 1)

    return LineChart(
        [
            Series(
                name, colours[name], [Dot(left(x), top(y), f"{y:.3f} at {x:,}") for x, y in line]
            )
            for name, line in points.items()
        ],
        {left(x): short(x) for x in x_ticks},
        {top(y): f"{y:g}" for y in y_ticks},
    )


def embedding_plot(catalogue: Catalogue, vectors: Floats) -> EmbeddingPlot:
    """A sample of the items by their vectors, coloured by the category that explains most."""
    size = min(len(catalogue), _MOST_DOTS)
    rows = np.sort(np.random.default_rng(0).choice(len(catalogue), size, replace=False))
    flat = flatten(vectors[rows])
    flat = (flat - flat.min(axis=0)) / (np.ptp(flat, axis=0) + 1e-12)
    items = catalogue.items[rows]
    labels = items.select(pl.coalesce("label", "id").str.head(80)).to_series()
    dots = [
        Dot(round(x * WIDTH, 1), round(y * HEIGHT, 1), label)
        for (x, y), label in zip(flat.tolist(), labels, strict=True)
    ]

    candidates = items.select(pl.selectors.starts_with("item.") & pl.selectors.string())
    feature = max(candidates, key=lambda column: _explained(column, flat), default=None)
    if feature is None:
        return EmbeddingPlot([Series("items", COLOURS[0], dots)], None, size)
    values, codes = _commonest(feature)
    series = [
        Series(name[:40], colour, [dots[at] for at in np.flatnonzero(codes == code)])
        for code, (name, colour) in enumerate(
            [*zip(values, COLOURS, strict=False), ("other", OTHER)]
        )
    ]
    return EmbeddingPlot(
        [each for each in series if each.dots], feature.name.removeprefix("item."), size
    )


def short(count: float) -> str:
    """`1500` as `1.5k`."""
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return f"{count:g}"


def _commonest(column: pl.Series) -> tuple[list[str], Floats]:
    """A value for each colour, and each row's position among them, or one past the last."""
    counts = column.drop_nulls().rename("value").value_counts()
    values = counts.sort("count", "value", descending=[True, False])["value"].head(len(COLOURS))
    codes = column.replace_strict(values, range(len(values)), default=len(values))
    return values.to_list(), codes.to_numpy()


def _explained(column: pl.Series, flat: Floats) -> float:
    """The variance between the colours that a column would give."""
    _, codes = _commonest(column)
    centred = flat - flat.mean(axis=0)
    groups = (centred[codes == code] for code in np.unique(codes))
    return float(sum(len(group) * (group.mean(axis=0) ** 2).sum() for group in groups))


def _ticks(low: float, high: float) -> Sequence[float]:
    """A few round numbers that enclose a range."""
    rough = (high - low or abs(high) or 1) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [round(count * step, 10) for count in range(first, last + 1)]
