from pathlib import Path

import pytest

from twotower_core.errors import InputError
from twotower_core.spec import Spec

SMALLEST = "name: eats\nevents: {path: o.csv, user: u, item: i, time: t}\n"
FEAST = '{repo: ../features, key: k, features: {"v:a": number}}'


def load(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(text)
    return Spec.load(tmp_path / "spec.yaml")


def test_the_smallest_spec_loads_and_round_trips(tmp_path):
    spec = load(tmp_path, SMALLEST + "items: {path: s.csv, id: i, listed: {from: opened}}")
    assert (spec.folder, spec.timezone) == (tmp_path, "UTC")
    assert Spec.model_validate_json(spec.model_dump_json()).items.listed.since == "opened"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "itmes: {}", "unknown key `itmes`. Did you mean `items`?"),
        (SMALLEST + "items: {path: s, id: i, radius: 3}", "in `items`, .* mean `radius_km`"),
        (SMALLEST + "items: {path: s, id: i, radius_km: -3}", "radius_km.*greater than 0"),
        (SMALLEST + "items: {path: s, id: i, groups: {path: g, item: i}}", "groups.group` is req"),
        (SMALLEST + "items: {path: s, id: i, features: {a: word}}", "features.a.*'category'"),
        (SMALLEST + "timezone: America/NewYork", "Did you mean `America/New_York`?"),
        (SMALLEST.replace(", time: t", ""), "`events.time` is required. Events need times"),
        (SMALLEST.replace("eats", "../x"), "in `name`"),
        (SMALLEST + "users: {id: u, feast: " + FEAST + "}", "`users.path` is required"),
        (SMALLEST + "users: {path: '', id: u, feast: " + FEAST + "}", "`path` is required, unless"),
        (SMALLEST + "users: {feast: {repo: f, key: k}}", "`users.feast.features` is required"),
        (SMALLEST + "users: {feast: " + FEAST.replace("v:", "") + "}", "as `view:feature`"),
        ("name: [", "not valid YAML"),
        ("", "should hold keys"),
    ],
)
def test_a_bad_spec_names_its_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_a_signature_names_feast_features_and_not_their_repository(tmp_path):
    plain = load(tmp_path, SMALLEST)
    spec = load(tmp_path, SMALLEST + f"users: {{feast: {FEAST}}}")
    assert Spec.model_validate_json(spec.model_dump_json()).users == spec.users
    assert spec.signature.model_dump()["users"]["feast"] == {
        "key": "k",
        "features": {"v:a": "number"},
    }
    assert plain.under(spec.signature).signature == spec.signature
    assert spec.under(plain.signature).signature == plain.signature
    # Stored homes have folders named by this digest.
    assert plain.signature.tables_key == "495bcc7d9cd8" != spec.signature.tables_key


def test_feast_alone_is_no_table_for_a_release_that_reads_one(tmp_path):
    profiles = load(tmp_path, SMALLEST + "users: {path: p, id: u, features: {plan: category}}")
    with pytest.raises(InputError, match="reads the table `users`"):
        load(tmp_path, SMALLEST + f"users: {{feast: {FEAST}}}").under(profiles.signature)


def test_a_missing_spec_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Spec.load(tmp_path / "nowhere.yaml")


def signed(**sections):
    kinds = {"column": "action", "weights": {"click": 0.2, "order": 1}}
    events = {"path": "e", "user": "u", "item": "i", "time": "t", "kind": kinds, "query": "q"}
    users = {"path": "u", "id": "u", "features": {"age": "number"}}
    content = {"name": "shop", "events": events | sections.pop("events", {}), "users": users}
    return Spec.parse(content | sections, Path("folder"))


@pytest.mark.parametrize(
    "edit",
    [
        {"timezone": "Asia/Muscat"},
        {"model": {"history": 1}},
        {"users": {"path": "new", "id": "u", "features": {"age": "category", "plan": "text"}}},
        {"events": {"kind": None, "query": None, "location": {"lat": "y", "lon": "x"}}},
        {"events": {"kind": {"column": "type", "weights": {"buy": 1}}}},
        {"events": {"query": "search"}},
    ],
)
def test_an_edited_spec_can_stand_under_the_earlier_signature(edit):
    edited, signature = signed(**edit), signed().signature
    assert edited.signature != signature == edited.under(signature).signature
    assert (edited.signature.tables_key == signature.tables_key) == ("model" in edit)
    assert edited.under(signature).users.path == edited.users.path
    assert edited.under(signature).folder == Path("folder")


def test_a_missing_table_is_named():
    with pytest.raises(InputError, match="the table `users`"):
        signed(users=None).under(signed().signature)


def test_the_order_of_equal_kinds_is_part_of_how_tables_are_read():
    one, other = (
        signed(events={"kind": {"column": "k", "weights": dict.fromkeys(order, 1)}}).signature
        for order in ("ab", "ba")
    )
    assert one.tables_key != other.tables_key
