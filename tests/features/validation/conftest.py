import shutil

import pytest

from tests.features.validation.series import Series
from twotower_core.settings import Settings


@pytest.fixture
def fresh(tmp_path):
    """A home in which no export has been accepted."""
    return Series(Settings(home=tmp_path / "fresh"))


@pytest.fixture(scope="session")
def first_home(tmp_path_factory):
    series = Series(Settings(home=tmp_path_factory.mktemp("accepted")))
    series.run()
    return series.settings.home


@pytest.fixture
def series(first_home, tmp_path):
    """A home in which the first 60 days have been accepted."""
    return Series(Settings(home=shutil.copytree(first_home, tmp_path / "home")))
