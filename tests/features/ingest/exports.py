"""Small exports written as literal text, and read through a spec."""

from textwrap import dedent
from types import SimpleNamespace

from twotower_core.spec import Spec
from twotower_features.export import trial_export
from twotower_features.user_ranges import EVERYONE

COLUMNS = {"path": "orders.csv", "user": "user", "item": "item", "time": "time"}
STORES = {"path": "stores.csv", "id": "id"}
PLACE = {"lat": "lat", "lon": "lon"}


def write(folder, **files):
    """Each keyword names a CSV file."""
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(dedent(text).lstrip("\n"), encoding="utf-8")


def spec_in(folder, events=None, items=None, **rest):
    content = {"name": "test", "events": COLUMNS | (events or {}), **rest}
    return Spec.parse(content | ({} if items is None else {"items": STORES | items}), folder)


def read_dataset(spec, **options):
    """The `summary` of a spec's tables, their whole `dataset`, and the `delisted` items' events."""
    with trial_export(spec, **options) as export:
        dataset = export.market.part(EVERYONE).dataset
    return SimpleNamespace(dataset=dataset, summary=export.summary, delisted=export.delisted)


def read(folder, events=None, items=None, **rest):
    return read_dataset(spec_in(folder, events, items, **rest))


def orders(**columns):
    """CSV text with the given columns. Those left out are sound, and keep the rows in order."""
    count = len(next(iter(columns.values())))
    sound = {"user": [f"u{row:03}" for row in range(count)], "item": "a" * count}
    columns = sound | {"time": ["2024-03-04 12:00:00"] * count} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)
