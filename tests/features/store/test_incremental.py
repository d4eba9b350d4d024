"""Any sequence of hourly runs leaves what one full build does."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.features.store.exports import Exports, in_small_pieces
from tests.features.store.operations import History, operation, order
from twotower_core.settings import Settings

pytestmark = pytest.mark.usefixtures("unregistered")


def follow(first, steps):
    with tempfile.TemporaryDirectory() as folder:
        history = History(Exports(Path(folder), Settings(home=Path(folder, "home"))), first)
        history.run()
        for operations in steps:
            for name, *arguments in operations:
                getattr(history, name)(*arguments)
            history.assert_as_if_built_at_once()


def scenarios(steps):
    runs = st.lists(st.lists(operation, min_size=1, max_size=3), min_size=steps, max_size=steps)
    return given(first=st.lists(order, min_size=15, max_size=30), steps=runs)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@scenarios(steps=4)
def test_in_many_shards(monkeypatch, first, steps):
    in_small_pieces(monkeypatch, shard=12, sample=8, chunk=10)
    follow(first, steps)


@settings(max_examples=2, phases=[Phase.generate])
@scenarios(steps=2)
def test_in_one_shard(first, steps):
    follow(first, steps)
