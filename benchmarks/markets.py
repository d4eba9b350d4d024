"""Simulated markets for the serving benchmark, each written as a spec with its tables."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import yaml

from twotower.simulator import simulate

END = datetime(2025, 6, 1, tzinfo=UTC)
MARKETS = {
    "located": "12 cities, with about 2,000 items in reach",
    "hours": "the same, with opening hours and groups",
    "discovery": "one city with every item in reach, where nobody comes back to an item",
    "placeless": "that market without any locations",
}


def write_market(name: str, folder: Path, items: int, events: int, seed: int = 0) -> Path:
    """Write one of `MARKETS`, and give the path of its spec."""
    if name in ("located", "hours"):
        full = name == "hours"
        return simulate(
            events, None, items, 12, seed=seed, end=END, in_reach=2000, hours=full, shelves=full
        ).write(folder)

    simulation = simulate(events, None, items, 1, seed=seed, end=END, in_reach=items, hours=False)
    firsts = simulation.events.unique(
        ["customer_id", "store_id"], keep="first", maintain_order=True
    )
    path = replace(simulation, events=firsts).write(folder)
    spec = yaml.safe_load(path.read_text())
    del spec["items"]["radius_km"]
    if name == "placeless":
        del spec["items"]["location"], spec["events"]["location"]
    path.write_text(yaml.safe_dump(spec))
    return path
