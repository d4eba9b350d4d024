"""What may happen to an export between runs, and the check that the runs have kept up with it."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest import mock

from hypothesis import strategies as st

from tests.features.shop import live
from twotower_core.runtime.executor import in_process
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_features.materialization.erasure import erase_user
from twotower_features.materialization.rolling_window import RollingWindow
from twotower_features.offline import OfflineTable
from twotower_features.online.sqlite import SqliteDatabase
from twotower_features.store.states import State, drawn, in_state

USERS = [f"user{number}" for number in (1, 2, 3, 10, 11, 20, 21, 22, 30)]
DAY, ANCHOR = 86_400, ("anchor", "z", 1)

user, item = st.sampled_from(USERS), st.sampled_from("abcd")
seconds = st.sampled_from([10, 20, DAY + 5000, 2 * DAY + 5000, 3 * DAY + 5000, 5 * DAY + 5000])
order = st.tuples(
    user, item, seconds, st.sampled_from(["order", "click", "view"]), st.sampled_from([48, 49])
)
orders, name = st.lists(order, max_size=14), st.sampled_from("pqrs")
operation = st.one_of(
    st.tuples(st.just("write"), name, orders),
    st.tuples(st.just("append"), name, orders),
    st.tuples(st.just("cut"), name, st.integers(0, 5)),
    st.tuples(st.just("delete"), name),
    st.tuples(st.just("replay"), name, name),
    st.tuples(st.just("catalogue"), st.sets(item, min_size=2)),
    st.tuples(st.just("profiles"), name, st.lists(st.tuples(user, st.sampled_from("xy")))),
    st.tuples(st.just("retract"), st.integers(0, 50)),
    st.tuples(st.just("erase"), user),
    st.tuples(st.just("wait")),
    st.tuples(st.just("refuse")),
    st.tuples(st.just("kill"), st.integers(1, 25)),
)


class KilledError(BaseException):
    pass


class History:
    """An export, with all that has been done to it."""

    def __init__(self, exports, first):
        self.exports, self.files, self.listed = exports, {"p": list(first)}, set("abcd")
        self.retracted, self.erased, self.now = [], set(), 2 * DAY
        exports.orders("anchor", [ANCHOR])
        exports.users("anchor", [("anchor", "x")])
        self.write("p", first)
        self.catalogue(self.listed)

    def write(self, name, rows):
        self.files[name] = list(rows)
        self.exports.orders(name, rows)

    def append(self, name, rows):
        self.write(name, [*self.files.get(name, []), *rows])

    def cut(self, name, rows):
        self.write(name, self.files.get(name, [])[rows:])

    def delete(self, name):
        self.files.pop(name, None)
        for table in ("orders", "users"):
            (self.exports.folder / table / f"{name}.csv").unlink(missing_ok=True)

    def replay(self, name, copy):
        self.write(copy, self.files.get(name, []))

    def catalogue(self, ids):
        self.listed = ids
        self.exports.items([*sorted(ids), "z"])

    def profiles(self, name, rows):
        self.exports.users(name, rows)

    def retract(self, at):
        if rows := [row for row in self._rows() if row[3] != "view"]:
            user, item, seconds, kind, _ = rows[at % len(rows)]
            self.retracted.append((user, item, seconds, kind))
            self.exports.journal.retract([live(user, item, seconds, kind=kind)])

    def erase(self, user):
        self.erased.add(user)
        erase_user(self.exports.spec, self.exports.settings, user)

    def wait(self):
        self.now += DAY

    def refuse(self):
        self.exports.read(commit=False)

    def kill(self, writes):
        """A run that ends at some write, and tidies nothing."""
        left = [writes]

        def dying(write):
            def attempt(*arguments, **options):
                left[0] -= 1
                if left[0] <= 0:
                    raise KilledError
                return write(*arguments, **options)

            return attempt

        doomed = (
            (Storage, "write"),
            (Storage, "remove"),
            (OfflineTable, "_save"),
            (SqliteDatabase, "_change"),
        )
        with ExitStack() as patches, suppress(KilledError):
            for owner, method in doomed:
                patches.enter_context(
                    mock.patch.object(owner, method, dying(getattr(owner, method)))
                )
            self.run()

    def run(self, exports=None):
        self.now += 1
        with mock.patch.object(RollingWindow, "_edge", 0):  # No row leaves by growing old.
            return (exports or self.exports).run(self.now)[0]

    def assert_as_if_built_at_once(self):
        export, home = self.run(), self.exports.folder / "fresh"
        shutil.rmtree(home, ignore_errors=True)
        fresh = replace(self.exports, settings=Settings(home=home), executor=in_process)
        fresh.journal.retract([live(*row[:3], kind=row[3]) for row in self.retracted])
        for user in self.erased:
            fresh.journal.erase(user)
        built, features = self.run(fresh), self.exports.features()

        assert features == fresh.features()
        assert features["user_history"] == features["offline user_history"]
        found = {
            user: (items, lats, count)
            for user, (items, _, _, lats, _, _, count, _) in features["user_history"].items()
        }
        assert found == self._histories()
        assert set(export.market.tally.counts.rows()) == set(built.market.tally.counts.rows())
        assert export.market.end == built.market.end
        events, storage, alive = (
            export.market.tables.events,
            export.market.storage,
            ~in_state(State.GONE),
        )
        sample = events.read(storage, where=alive & drawn(events.sample_share))
        assert events.read_sample(storage).filter(alive).equals(sample)

    def _rows(self):
        return [row for name in sorted(self.files) for row in self.files[name]]

    def _histories(self):
        """Each user's newest items and places, and how many events they have."""
        events = {"anchor": {(1, "z", "order"): 48}}
        for user, item, seconds, kind, lat in self._rows():
            counts = kind != "view" and item in self.listed and seconds < self.now
            if (
                counts
                and user not in self.erased
                and (user, item, seconds, kind) not in self.retracted
            ):
                events.setdefault(user, {}).setdefault((seconds, item, kind), lat)
        newest = {user: sorted(own.items(), reverse=True)[:3] for user, own in events.items()}
        return {
            user: ([key[1] for key, _ in own], [lat for _, lat in own], len(events[user]))
            for user, own in newest.items()
        }
