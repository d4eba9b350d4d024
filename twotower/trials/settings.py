"""The settings to try: every combination of some keys' values, and those of the champion."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from pydantic import ValidationError

from twotower_core.errors import InputError, suggestion
from twotower_core.spec import Spec
from twotower_core.spec.learning import Model, Training
from twotower_core.spec.signature import Signature
from twotower_core.spec.spec import explain
from twotower_core.strict import StrictModel

MOST_TRIALS = 64

Grid = Mapping[str, Sequence[object]]  # The values to try, by a key such as `training.negatives`.

_ON_ONE_CORE = {"workers": 1, "device": "cpu", "warm_start": False}
_KEYS = [
    *(f"model.{name}" for name in Model.model_fields if name != "encoders"),
    *(f"training.{name}" for name in Training.model_fields if name not in _ON_ONE_CORE),
]


class _Sections(StrictModel):
    model: Model
    training: Training


def parse_grid(options: Sequence[str]) -> Grid:
    """The grid of some options written as `KEY=A,B`, where `null` is a value too."""
    grid: dict[str, list[str | None]] = {}
    for option in options:
        key, _, listed = map(str.strip, option.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not all([key, *values]):
            raise InputError(f"`--set {option}` should be like `--set training.passes=1,2`.")
        if key in grid:
            raise InputError(f"`{key}` is set twice. Give all its values at once, with commas.")
        grid[key] = [None if value == "null" else value for value in values]
    return grid


def combinations(spec: Spec, grid: Grid) -> dict[str, Spec]:
    """The spec with each combination of a grid's values, by name. An empty grid has none."""
    for key, values in grid.items():
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or f" The keys are {', '.join(_KEYS)}."
            raise InputError(f"`{key}` is not a setting that can be tried.{hint}")
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"Give `{key}` a list of one or more values to try.")
    if (count := prod(map(len, grid.values()))) > MOST_TRIALS:
        raise InputError(f"That is {count:,} combinations. Try at most {MOST_TRIALS} at a time.")
    chosen = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return {_name(each): as_trial(spec, each) for each in chosen if each}


def as_trial(spec: Spec, values: Mapping[str, object]) -> Spec:
    """A spec with some keys changed, and set to train afresh on one core."""
    sections = {"model": spec.model.model_dump(), "training": spec.training.model_dump()}
    sections["training"] |= _ON_ONE_CORE
    for key, value in values.items():
        section, name = key.split(".")
        sections[section][name] = value
    try:
        return spec.model_copy(update=dict(_Sections.model_validate(sections)))
    except ValidationError as error:
        raise InputError(f"Cannot try {_name(values)}: {explain(error)}") from None


def as_released(spec: Spec, signature: Signature, params: Mapping[str, str]) -> Spec:
    """The spec with a release's signature, and the settings among its run's MLflow parameters."""
    logged = {
        f"training.{name}": None if value == "None" else value
        for name, value in params.items()
        if f"training.{name}" in _KEYS
    }
    return as_trial(spec.under(signature).model_copy(update={"training": Training()}), logged)


def _name(values: Mapping[str, object]) -> str:
    shown = {key: "null" if value is None else value for key, value in values.items()}
    return " ".join(f"{key.partition('.')[2]}={value}" for key, value in shown.items())
