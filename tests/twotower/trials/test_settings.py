import pytest
from hypothesis import given
from hypothesis import strategies as st

from twotower.trials.settings import MOST_TRIALS, as_released, as_trial, combinations, parse_grid
from twotower_core.errors import InputError
from twotower_core.spec import Spec
from twotower_core.spec.learning import Model, Training

EVENTS = {"path": "orders.csv", "user": "u", "item": "i", "time": "t"}
SPEC = Spec.model_validate({"name": "eats", "events": EVENTS, "training": {"passes": 3}})


def test_every_combination_is_the_spec_with_those_keys_changed():
    grid = parse_grid(["training.passes=1, null", "model.similarity=dot,cosine"])
    found = combinations(SPEC, grid)
    assert {
        name: (each.training.passes, each.model.similarity) for name, each in found.items()
    } == {
        "passes=1 similarity=dot": (1, "dot"),
        "passes=1 similarity=cosine": (1, "cosine"),
        "passes=null similarity=dot": (None, "dot"),
        "passes=null similarity=cosine": (None, "cosine"),
    }
    assert all(each.events == SPEC.events for each in found.values())
    assert combinations(SPEC, {}) == {}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["training.negative=5"], "Did you mean `training.negatives`"),
        (["serving.search=memory"], "not a setting that can be tried"),
        (["training.workers=2"], "not a setting that can be tried"),
        (["training.passes=1,many"], "passes=many: in `training.passes`"),
        (["training.learning_rate=nan"], "training.learning_rate"),
        (["model.similarity=cosin"], "'cosine'"),
        (["training.passes"], "should be like"),
        (["training.passes=1,"], "should be like"),
        (["training.seed=1", "training.seed=2"], "set twice"),
        ([f"training.seed={','.join(map(str, range(MOST_TRIALS + 1)))}"], "at most 64"),
    ],
)
def test_a_mistake_is_named(options, complaint):
    with pytest.raises(InputError, match=complaint):
        combinations(SPEC, parse_grid(options))


@pytest.mark.parametrize("values", ["dot", 5, []])
def test_python_gives_lists(values):
    with pytest.raises(InputError, match="a list"):
        combinations(SPEC, {"model.similarity": values})


@given(
    st.builds(
        Training,
        seed=st.integers(0, 2**40),
        workers=st.integers(1, 4),
        learning_rate=st.floats(1e-9, 1),
        passes=st.none() | st.integers(1, 9),
    )
)
def test_a_releases_settings_come_back_from_mlflows_text(training):
    released = SPEC.model_copy(update={"training": training, "model": Model(dimensions=8)})
    params = {name: str(value) for name, value in (*released.model, *training, ("split", "May"))}
    assert as_released(SPEC, released.signature, params) == as_trial(released, {})
