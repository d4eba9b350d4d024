"""A folder of CSV files that a test edits, and hourly runs over it."""

import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.features.shop import WEIGHTS, at
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.export import read_export
from twotower_features.ingest import chunks
from twotower_features.journal.journal import Journal
from twotower_features.materialization.materialize import materialize
from twotower_features.offline import OfflineTable
from twotower_features.online.connection import open_database
from twotower_features.online.feast_encoding import decode
from twotower_features.repository import repo_storage
from twotower_features.store import table
from twotower_features.store.store import EventStore
from twotower_features.user_ranges import EVERYONE
from twotower_features.views import OFFLINE, USER_HISTORY, all_views, user_profile

COLUMNS = {"user": "user", "item": "item", "time": "time"}
SPEC = {
    "name": "shop",
    "events": COLUMNS
    | {
        "path": "orders",
        "kind": {"column": "kind", "weights": WEIGHTS},
        "location": {"lat": "lat", "lon": "lon"},
        "max_set_aside": 1,
    },
    "items": {"path": "items.csv", "id": "id"},
    "users": {"path": "users", "id": "id", "features": {"plan": "category"}, "max_set_aside": 1},
    "model": {"history": 3},
}


def in_small_pieces(monkeypatch, shard=6, sample=8, chunk=5):
    """Give a few rows the shards, the sample and the chunks of a large log."""
    monkeypatch.setattr(table, "SHARD_ROWS", shard)
    monkeypatch.setattr(table, "SAMPLE_ROWS", sample)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", chunk)


def through_pickle(function, calls):
    """An executor that shares nothing with its caller."""
    sent = pickle.dumps(function)
    for call in calls:
        yield pickle.loads(pickle.dumps(pickle.loads(sent)(*pickle.loads(pickle.dumps(call)))))


@dataclass
class Exports:
    """An order is `(user, item, seconds, kind, lat)`, of which the last two may be left out."""

    folder: Path
    settings: Settings
    content: dict = field(default_factory=lambda: SPEC)
    executor: object = through_pickle

    @property
    def spec(self):
        return Spec.parse(self.content, self.folder)

    @property
    def journal(self):
        return Journal(self.spec, self.settings)

    @property
    def store(self):
        return replace(EventStore.of(self.spec, self.settings), executor=self.executor)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def orders(self, name, rows):
        lines = ["user,item,time,kind,lat,lon"]
        for user, item, seconds, *rest in rows:
            kind, lat = *rest, *("order", 48)[len(rest) :]
            lines.append(f"{user},{item},{at(seconds).isoformat()},{kind},{lat},11")
        self.write(f"orders/{name}.csv", "\n".join(lines) + "\n")

    def items(self, ids):
        self.write("items.csv", "\n".join(["id", *ids]) + "\n")

    def users(self, name, rows):
        self.write(f"users/{name}.csv", "\n".join(["id,plan", *map(",".join, rows)]) + "\n")

    def read(self, *, commit=True, quick=True):
        with self.store.using(to_commit=True) as store:
            export = read_export(self.spec, self.settings, store, {}, quick=quick)
            if commit:
                store.commit({self.spec.signature.tables_key: export.market.tables})
        return export

    def run(self, seconds=10**6, **options):
        """Read and materialize. Gives the export, and how many users were written."""
        export = self.read(**options)
        written = materialize(export.market, self.settings, at(seconds)).users
        self.store.prune([])
        return export, written

    def events(self, *columns, **options):
        return self.read(**options).market.events(EVERYONE).select(columns).rows()

    def features(self):
        """Every view's newest offline rows, and the users' online values."""
        spec, found = self.spec, {}
        for view in all_views(spec):
            rows = (
                OfflineTable(repo_storage(spec, self.settings) / OFFLINE / view.name, view)
                .latest(EVERYONE)
                .collect()
            )
            rows = rows.drop_nulls("row_digest").select(view.key, *view.features)
            found[f"offline {view.name}"] = {key: values for key, *values in rows.rows()}
        database = open_database(spec, self.settings)
        for view in (USER_HISTORY, user_profile(spec.signature)):
            found[view.name] = online = {}
            for user in database.ids(view):
                names = tuple((view.name, name) for name in view.features)
                ((_, *values),), _ = database.read_users([user], names, ("-",))
                if any(values):
                    pairs = zip(values, view.features.values(), strict=True)
                    online[user] = [decode([value], dtype)[0] for value, dtype in pairs]
        return found
