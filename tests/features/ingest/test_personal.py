"""No message quotes a user's id or search, and an erased user's rows are not written."""

import polars as pl
import pytest

from tests.features.ingest.exports import orders, read, spec_in, write
from twotower_core.errors import InputError
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_features.export import stage
from twotower_features.journal.journal import Journal
from twotower_features.store.manifest import StoredTables
from twotower_features.store.update import Update

ANN, BOB = "secret-ann", "secret-bob"
LOG = orders(
    user=[ANN, BOB], search=["secret soup", ""], note=[ANN, "x"], card=["secret1", "secret2"]
)
PEOPLE = {"path": "people.csv", "id": "id"}
EXTRA = {"path": "extra.csv", "using": {"user": "who"}}
WITH_PLAN = {"features": {"plan": "category"}}

CASES = {
    "no row of extra.csv has": (
        {"events": {"join": EXTRA, **WITH_PLAN}},
        {"extra": f"who,plan\n{BOB},a\n"},
    ),
    "extra.csv row 3: `who` is [private], a duplicate key": (
        {"events": {"join": EXTRA, **WITH_PLAN}},
        {"extra": f"who,plan\n{BOB},a\n{BOB},b\n"},
    ),
    "row 2: `card` is [private]": (
        {"events": {"join": {"path": "extra.csv", "using": "card"}, **WITH_PLAN}},
        {"extra": "card,plan\nsecret2,a\n"},
    ),
    "stores.csv row 2: `owner` is [private]": (
        {"items": {"join": {"path": "extra.csv", "using": {"owner": "user"}}, **WITH_PLAN}},
        {"stores": f"id,owner\na,{ANN}\n", "extra": f"user,plan\n{BOB},a\n"},
    ),
    "No user with events has a profile": ({"users": PEOPLE}, {"people": "id\nsecret-cat\n"}),
    "people.csv row 2: `id` is [private]": (
        {"users": PEOPLE | WITH_PLAN},
        {"people": f"id,plan\n{ANN},a\n{ANN},b\n{BOB},a\nc,a\n"},
    ),
    "Does it have a header?": ({"users": PEOPLE}, {"people": f"{ANN},gold\n{BOB},gold\n"}),
    "`search` is empty": ({"events": {"query": "search", "where": 'search != "user"'}}, {}),
    "cannot be applied": ({"events": {"where": "concat(\"user\", '')::INT > 0"}}, {}),
    "`note` is [private], which is not a number": ({"events": {"value": "note"}}, {}),
    "lacks: [private]": ({"events": {"kind": {"column": "note", "weights": {"x": 1}}}}, {}),
    "has both [private] and [private]": (
        {"events": {"query": "search", "features": {"search": "category"}}},
        {"orders": orders(search=["Secret", "secret"])},
    ),
    "row 2: `user` is a word that often means no value": ({}, {"orders": orders(user=["NULL"])}),
}


@pytest.mark.parametrize("expected", CASES)
def test_a_message_cites_the_row_and_not_the_user(tmp_path, expected):
    sections, files = CASES[expected]
    write(tmp_path, **{"orders": LOG} | files)
    try:
        said = "\n".join(read(tmp_path, **sections).summary.warnings)
    except InputError as error:
        said = str(error)
    assert expected in said
    assert "secret" not in said.lower() and "NULL`" not in said.replace("IS NULL`", "")


def test_a_folder_named_for_a_user_is_not_quoted(tmp_path):
    (tmp_path / f"log/user={ANN}").mkdir(parents=True)
    write(tmp_path / f"log/user={ANN}", part="item,time\n" + "a,2024-03-04\n" * 4 + "a,never\n")
    (warning,) = read(tmp_path, {"path": "log"}).summary.warnings
    assert "log/user=[private]/part.csv row 6" in warning


def test_an_erased_users_rows_of_joined_tables_are_not_written(tmp_path):
    write(
        tmp_path,
        orders=LOG + f"a,{ANN},2024-03-04,,,,shifted\n",
        extra=f"who,plan\n{ANN},old\n{BOB},old\n{BOB},new\n",
        cards="card,bank\nsecret1,old\nsecret2,new\n",
    )
    joins = [
        EXTRA | {"where": "plan = 'new'"},
        {"path": "cards.csv", "using": "card", "where": "bank = 'new'"},
    ]
    features = {"plan": "category", "bank": "category"}
    spec = spec_in(tmp_path, {"join": joins, "features": features, "max_set_aside": 1})
    journal, storage = (
        Journal(spec, Settings(home=tmp_path / "home")),
        Storage(str(tmp_path / "store")),
    )
    journal.erase(ANN)
    stage(Update(spec, StoredTables(), storage, 1, journal), Storage(str(tmp_path)))
    aside = pl.read_csv(tmp_path / "set-aside.csv").select("file", "row", "who")
    assert aside.rows() == [("orders.csv", 4, None), ("extra.csv", 3, BOB), ("cards.csv", 2, None)]
    assert not any(each in (tmp_path / "set-aside.csv").read_text() for each in (ANN, "secret1"))
