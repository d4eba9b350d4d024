import numpy as np
from numpy import nan

from twotower_core.data.history import History


def test_a_users_last_place_is_that_of_their_newest_event_with_one():
    events = np.array([nan, 1, 2, nan, 3, 4, nan])
    history = History(np.array([0, 3, 3, 4, 5, 6, 7]), None, None, None, events, -events)
    lat, lon = history.last_places()
    np.testing.assert_array_equal(lat, [1, nan, nan, 3, 4, nan])
    np.testing.assert_array_equal(lon, -lat)
    assert np.isnan(History.empty(2).last_places()).all()
