from datetime import UTC, datetime

import pytest

from twotower_core.errors import InputError
from twotower_serving.retrieval.requests import EventsRequest, RecommendRequest


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ('"007"', "007"),
        ("7", "7"),
        ("17850.0", "17850"),
        ("9223372036854775807123", "9223372036854775807123"),
        ('"NA"', "NA"),
    ],
)
def test_an_id_may_be_a_json_number(sent, meant):
    assert RecommendRequest.parse(f'{{"user_id": {sent}}}'.encode()).user_id == meant


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"user_id": true', "`user_id`"),
        ('"user_id": 1e19', "send the id as a string"),
        ('"user_id": NaN', "send the id as a string"),
        ('"user_id": ""', "at least 1 character"),
        ('"user_id": "\\ud800"', "Invalid JSON"),
        ('"userid": 1', "Did you mean `user_id`"),
        ('"user_id": 1, "lat": NaN, "lon": 0', "`lat`: Input should be a finite number"),
        ('"user_id": 1, "lat": 91, "lon": 0', "`lat`: .* 90"),
        ('"user_id": 1, "lat": 40', "both `lat` and `lon`"),
        ('"user_id": 1, "k": 1001', "`k`: .* 1000"),
        ('"user_id": 1, "context": {"a": NaN}', "`context`: .* finite numbers"),
        ('"user_id": 1, "max_km": 0', "`max_km`"),
        ('"user_id": 1, "time": "0001-01-01T00:00:00+23:00"', "between 1971 and 2099"),
        ('"user_id": 1, "time": "yesterday"', "`time`"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(fields, message):
    with pytest.raises(InputError, match=message):
        RecommendRequest.parse(f"{{{fields}}}".encode())


def test_a_bad_event_is_named_by_its_position():
    events = [{"user_id": 1, "item_id": 2}, {"user_id": 1, "item": 2}]
    with pytest.raises(InputError, match=r"`events.1`: Unknown key `item`. Did you mean `item_id`"):
        EventsRequest.parse({"events": events})


def test_a_time_with_no_offset_is_in_the_specs_zone():
    noon_utc = datetime(2024, 7, 1, 12, tzinfo=UTC)
    for time in ("2024-07-01T08:00", "2024-07-01T12:00Z", "2024-07-01T14:00+02:00", 1719835200):
        assert RecommendRequest(user_id="u", time=time).when("America/New_York") == noon_utc
