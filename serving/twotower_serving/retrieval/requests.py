"""The request classes of the HTTP and Python APIs, and their limits. A light import."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    WrapValidator,
    model_validator,
)

from twotower_core.errors import InputError
from twotower_core.normalization import EXACT_FLOATS, normalize_label
from twotower_core.strict import StrictModel, sentence

MOST_BYTES = 4 * 2**20
MOST_RESULTS = 1000
MOST_EVENTS = 1000
MOST_IDS = 10_000
MOST_EXTRAS = 100  # Trial events, context features, and tags in one feature.
LONGEST_ID = 256
LONGEST_TEXT = 1000
_LARGEST = 1e18


def _id(value: Any) -> Any:
    """The normalized id. A value of another type is left for pydantic to refuse."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    if isinstance(value, float) and not abs(value) < EXACT_FLOATS:
        raise ValueError("this number cannot be read exactly: send the id as a string")
    return normalize_label(value) or ""


def _plausible(time: datetime) -> datetime:
    if not 1970 < time.year < 2100:
        raise ValueError("the year should be between 1971 and 2099")
    return time


def _few_and_finite(context: Any, validate: Callable[[Any], Any]) -> Any:
    """Pydantic's own complaints would be one for each member of a union, for each feature."""
    if isinstance(context, dict) and len(context) > MOST_EXTRAS:
        raise ValueError(f"should have at most {MOST_EXTRAS} features")
    with suppress(ValidationError):
        features = validate(context)
        numbers = [value for value in context.values() if isinstance(value, int | float)]
        if all(abs(number) <= _LARGEST for number in numbers):
            return features
    raise ValueError("should map names to finite numbers, short texts or lists of tags")


_IdText = Annotated[str, StringConstraints(min_length=1, max_length=LONGEST_ID)]
Id = Annotated[_IdText, BeforeValidator(_id, json_schema_input_type=_IdText | float)]
Ids = Annotated[list[Id], Field(max_length=MOST_IDS, fail_fast=True)]
Text = Annotated[str, StringConstraints(max_length=LONGEST_TEXT)]
Time = Annotated[datetime, AfterValidator(_plausible)]
Count = Annotated[int, Field(ge=1, le=MOST_RESULTS)]
Amount = Annotated[float, Field(ge=-_LARGEST, le=_LARGEST)]
Tags = Annotated[list[Id], Field(max_length=MOST_EXTRAS, fail_fast=True)]
Context = Annotated[
    dict[Text, bool | int | float | Text | Tags | None], WrapValidator(_few_and_finite)
]


class RequestBody(StrictModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, content: bytes | dict[str, Any]) -> Self:
        """From JSON or from keyword values. Anything wrong is an `InputError` of one sentence."""
        try:
            if isinstance(content, bytes):
                return cls.model_validate_json(content)
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
            key = ".".join(map(str, problem["loc"]))[:LONGEST_ID]
            message = sentence(problem)
            message = message[0].upper() + message[1:]
            raise InputError(f"`{key}`: {message}" if key else message) from None


class TimeAndPlace(RequestBody):
    lat: float | None = Field(default=None, ge=-90, le=90)
    lon: float | None = Field(default=None, ge=-180, le=180)
    time: Time | None = None
    """ISO 8601; the default is now. A time with no offset is in the spec's `timezone`."""

    @model_validator(mode="after")
    def _whole_place(self) -> Self:
        if (self.lat is None) != (self.lon is None):
            raise ValueError("Give both `lat` and `lon`, or neither")
        return self

    def when(self, timezone: str) -> datetime:
        if self.time is None:
            return datetime.now(UTC)
        return self.time if self.time.tzinfo else self.time.replace(tzinfo=ZoneInfo(timezone))


class TrialEvent(TimeAndPlace):
    item_id: Id
    kind: Id | None = None
    """One of the spec's kinds; the default is the one that counts most."""


class Event(TrialEvent):
    user_id: Id
    session: Text | None = None
    query: Text | None = None
    value: Amount | None = None


class EventsRequest(RequestBody):
    events: list[Event] = Field(max_length=MOST_EVENTS, fail_fast=True)


class ItemIdsRequest(RequestBody):
    item_ids: Ids


class RequestContext(TimeAndPlace):
    """Everything in a request for a feed except its user."""

    k: Count = 10
    query: Text | None = None
    """Search text."""
    context: Context | None = None
    """Values of the spec's `events.features`."""
    group: Id | None = None
    """The shelf that the user is looking at."""
    max_km: float | None = Field(default=None, gt=0, le=1e9)
    """Narrows every item's radius."""
    trial: list[TrialEvent] = Field(default=[], max_length=MOST_EXTRAS, fail_fast=True)
    """Events to imagine in the user's history. They are not stored."""
    exclude: Ids | None = None
    only_new: bool = False
    """Leave out every item that the user has an event with."""
    explain: bool = False
    """Add each item's label and the parts of its score."""


class RecommendRequest(RequestContext):
    user_id: Id


class RankRequest(RecommendRequest):
    item_ids: Ids
    k: int = Field(default=MOST_IDS, ge=1, le=MOST_IDS)


class SimilarRequest(TimeAndPlace):
    item_id: Id
    k: Count = 10
    explain: bool = False
    """Add each item's label."""


class EmbedRequest(RequestContext):
    user_id: Id | None = None
    item_ids: Annotated[list[Id], Field(max_length=MOST_RESULTS, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _something_to_embed(self) -> Self:
        if self.user_id is None and self.item_ids is None:
            raise ValueError("Give `user_id`, `item_ids` or both")
        return self
