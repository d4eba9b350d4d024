"""The spec's description of the user's tables."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from twotower_core.spec.signature import (
    EntityInputs,
    EventInputs,
    FeastInputs,
    Inputs,
    ItemInputs,
    UserInputs,
)
from twotower_core.strict import StrictModel

# A list, or its only entry.
Strings = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


class FillDown(StrictModel):
    by: Strings = Field(min_length=1)
    """The columns that the rows of a group share, such as the order's number."""
    columns: Strings
    """The columns whose empty cells take their group's first value."""


class Source(StrictModel):
    path: str
    """A file, folder, glob, Delta table or database. `${NAME}` is an environment variable."""
    sql: str | None = None
    """The query that gives the table, where `path` is a database."""
    fill_down: FillDown | None = None
    """For exports that write what a group of rows shares on its first row only."""
    compute: dict[str, str] = Field(default_factory=dict)
    """New columns, each with its SQL expression."""
    where: str | None = None
    """An SQL condition that rows must meet."""
    missing: Strings = ()
    """Cell values that mean "no value", such as `?`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where numbers such as `1,234` leave it open."""
    time_format: str | None = None
    """A strftime pattern, where the file leaves the order of day and month open."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8 and have no byte-order mark."""
    header: Strings = ()
    """The names of the columns, for files that have no row of them."""
    sheet: str | None = None
    """The sheet of a workbook, where several have the columns."""
    max_set_aside: float = Field(default=0.3, ge=0, le=1)
    """The share of faulty rows, or of unreadable cells in a column, past which a run stops."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"`{encoding}` is not an encoding, such as `cp1252`") from None
        return encoding


class Join(Source):
    using: Strings | dict[str, str] = Field(min_length=1)
    """The columns that both tables share, or a map from that table's names to this one's."""

    @property
    def keys(self) -> dict[str, str]:
        """Each key's name in the joined table, by its name in the table that it is joined to."""
        return self.using if isinstance(self.using, dict) else {key: key for key in self.using}


class Table(Source, Inputs):
    join: Join | tuple[Join, ...] = ()
    """One or more tables that add columns to this one."""

    @property
    def joins(self) -> tuple[Join, ...]:
        return self.join if isinstance(self.join, tuple) else (self.join,)


class Events(EventInputs, Table):
    user: str
    """The column of user ids."""
    item: str
    """The column of item ids."""
    time: str
    """The column of event times."""
    date: str | None = None
    """The column of dates, where `time` holds only the time of day."""
    session: str | None = None
    """The column of order or visit ids. Without it, a session is one user at one time."""
    value: str | None = None
    """The column of amounts, for business metrics."""
    group: str | None = None
    """The column naming the shelf that the user chose from."""


class Listed(StrictModel):
    since: str | None = Field(default=None, alias="from")
    """The column with the time an item was first listed."""
    until: str | None = None
    """The column with the time an item was delisted."""


class Hours(Source):
    item: str
    """The column of item ids."""
    day: str | None = None
    """The column of weekdays. Without it, `{day}` in a column's name stands for each weekday's."""
    opens: Strings = Field(min_length=1)
    """The column of local opening times, or one for each shift."""
    closes: Strings = Field(min_length=1)
    """The same for closing times. One at or before the opening time is on the next day."""
    monday: Literal[0, 1, 2] | None = None
    """Monday's number, where weekdays are numbers."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.opens) != len(self.closes):
            raise ValueError("`opens` and `closes` must name the same number of columns")
        return self


class Groups(Source):
    item: str
    """The column of item ids."""
    group: str
    """The column of group ids."""


class FeastSource(FeastInputs):
    repo: str
    """The folder that holds the repository's `feature_store.yaml`."""


class EntityTable(EntityInputs, Table):
    """Items or users. With `feast` as its only key there is no table, and `path` is empty."""

    feast: FeastSource | None = None
    """Features from your own Feast repository."""

    @model_validator(mode="before")
    @classmethod
    def _feast_alone(cls, data: Any) -> Any:
        alone = isinstance(data, dict) and data.keys() == {"feast"}
        return data | {"path": "", "id": ""} if alone else data

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        others = self.model_dump(exclude={"path", "feast"}, exclude_defaults=True)
        if not self.path and (others != {"id": ""} or not self.feast):
            raise ValueError("`path` is required, unless `feast` is the only key")
        return self


class Items(EntityTable, ItemInputs):
    id: str
    """The column of item ids."""
    radius_km: PositiveFloat | str | None = None
    """How far the item reaches: a number, or a column."""
    available: str | None = None
    """The column that says whether the item can be offered today."""
    listed: Listed | None = None
    """When the item came and went."""
    hours: Hours | None = None
    """A table of weekly opening hours."""
    groups: Groups | str | None = None
    """A table of the shelves that items are on, or one column's name."""
    label: str | None = None
    """The column of names to show in the report and the explorer."""


class Users(EntityTable, UserInputs):
    id: str
    """The column of user ids."""
