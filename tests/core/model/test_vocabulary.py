from pathlib import Path

import numpy as np
import polars as pl
import pytest

from twotower_core.errors import InputError
from twotower_core.model.vocabulary import Vocabulary
from twotower_core.spec import Spec

FEATURES = {"cuisine": "category", "price": "number", "dishes": "tags", "menu": "text"}
ITEMS = pl.DataFrame(
    {
        "id": ["7", "007", "x"],
        "item.cuisine": ["thai", None, "thai"],
        "item.price": [10.0, 18.0, None],
        "item.dishes": [["soup", "rice"], [], None],
        "item.menu": ["Hot PIZZA!", "", None],
    }
).to_dict()
ENCODED = []


def letters(texts):
    ENCODED.extend(texts)
    return [[len(text), text.count("Z")] for text in texts]


def nonsense(texts):
    return np.full((len(texts), 2), np.nan)


def fitted(**model):
    content = {
        "name": "test",
        "events": {"path": "e.csv", "user": "u", "item": "i", "time": "t", "query": "q"},
        "items": {"path": "i.csv", "id": "id", "features": FEATURES},
        "model": model,
    }
    return Vocabulary.fit(Spec.parse(content, Path()).signature, ITEMS, np.arange(0))


def tokens(vocabulary, name, *cells):
    """Each cell's tokens by value, with their weights."""
    values = [value for section in vocabulary.known.values() for value in section]
    encoded = vocabulary.encode({name: pl.Series(cells)}, len(cells))
    bags = [encoded.take(np.array([row])) for row in range(len(cells))]
    return [
        {
            values[row]: round(float(weight), 2)
            for row, weight in zip(bag.tokens, bag.weights, strict=True)
            if weight
        }
        for bag in bags
    ]


def test_unseen_values_and_empty_cells_add_nothing():
    assert tokens(fitted(), "item.cuisine", "thai", "zulu", None) == [{"thai": 1}, {}, {}]
    assert tokens(fitted(), "item.dishes", ["soup", None, "rice", "new"], [], None) == [
        {"soup": 0.71, "rice": 0.71},
        {},
        {},
    ]


def test_a_feature_that_has_changed_kind_adds_nothing():
    assert tokens(fitted(), "item.price", "cheap") == [{}]
    assert tokens(fitted(), "item.cuisine", ["thai"]) == [{}]


def test_a_number_lies_between_two_quantiles():
    assert tokens(fitted(), "item.price", 10.25, -5.0, 99.0, float("nan")) == [
        {10: 0.75, 11: 0.25},
        {10: 1},
        {18: 1},
        {},
    ]


def test_search_text_and_item_text_share_their_words():
    assert tokens(fitted(), "query", "pizzas", "?") == [{"pizz": 1}, {}]
    assert {"pizza", "pizz", "hot"} == set(*tokens(fitted(), "item.menu", "Hot PIZZA!"))


def test_a_users_own_encoder_sees_each_value_once(tmp_path):
    ENCODED.clear()
    vocabulary = fitted(encoders={"item.menu": f"{__name__}:letters"})
    vocabulary.save(tmp_path)
    vocabulary = Vocabulary.load(vocabulary.signature, tmp_path)
    menus = pl.Series(["ZZZ", None, "Hot PIZZA!", "ZZZ"])
    assert vocabulary.encode({"item.menu": menus}, 4).dense.tolist() == [
        [3, 3],
        [0, 0],
        [10, 2],
        [3, 3],
    ]
    assert ENCODED == ["Hot PIZZA!", "", "ZZZ"]


@pytest.mark.parametrize(
    ("encoders", "message"),
    [
        ({"item.menus": "a:b"}, "Did you mean `item.menu`"),
        ({"item.menu": "no_such_module:encode"}, "Cannot import"),
        ({"item.menu": f"{__name__}:nonsense"}, "finite numbers"),
    ],
)
def test_a_faulty_encoder_is_named(encoders, message):
    with pytest.raises(InputError, match=message):
        fitted(encoders=encoders)


@pytest.mark.slow
def test_a_text_model_matches_by_meaning():
    pytest.importorskip("sentence_transformers")
    try:
        vocabulary = fitted(text_model="sentence-transformers/all-MiniLM-L6-v2")
    except InputError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    pizza = vocabulary.encode(ITEMS, 3).dense[0]
    searches = vocabulary.encode({"query": pl.Series(["italian food", "car insurance"])}, 2).dense
    italian, insurance = searches @ pizza
    assert italian > insurance + 0.2


@pytest.mark.parametrize("encoders", [{}, {"user.town": f"{__name__}:letters"}])
def test_only_values_that_several_users_or_the_catalogue_share_are_kept(encoders, tmp_path):
    content = {
        "name": "test",
        "events": {"path": "e.csv", "user": "u", "item": "i", "time": "t", "query": "q"},
        "items": {"path": "i.csv", "id": "id", "features": FEATURES},
        "users": {
            "path": "u.csv",
            "id": "id",
            "features": {"town": "category", "income": "number"},
        },
        "model": {"encoders": encoders},
    }
    requests = pl.DataFrame(
        {
            "query": ["soup", "soup", "soup xanax", "xanax", "xanax", "xanax hot"],
            "user.town": ["Oslo", "Oslo", "Oslo", "Tiny", "Tiny", "Tiny"],
            "user.income": [10.0, 20.0, 60.0, 98765.0, 98765.0, 98765.0],
        }
    )
    signature, users = Spec.parse(content, Path()).signature, np.array([0, 1, 2, 3, 3, 3])
    Vocabulary.fit(signature, ITEMS | requests.to_dict(), users).save(tmp_path)
    kept = Vocabulary.load(signature, tmp_path)
    assert set(kept.known["words"]) == {"hot", "pizz", "pizza", "soup"}
    towns = [each["value"] for each in kept.cached.values()] or [kept.known["user.town"]]
    assert towns[0].to_list() == ["Oslo"]
    assert kept.known["user.income"].to_list() == [30, (20 + 60 + 98765) / 3]


def test_an_encoder_still_reads_values_that_no_users_share(tmp_path):
    content = {
        "name": "test",
        "events": {"path": "e.csv", "user": "u", "item": "i", "time": "t", "query": "q"},
        "model": {"encoders": {"query": f"{__name__}:letters"}},
    }
    signature, queries = Spec.parse(content, Path()).signature, {"query": pl.Series(["aZ"])}
    Vocabulary.fit(signature, ITEMS | queries, np.array([0])).save(tmp_path)
    kept = Vocabulary.load(signature, tmp_path)
    assert [each.height for each in kept.cached.values()] == [0]
    assert kept.encode(queries, 1).dense.tolist() == [[2, 1]]
