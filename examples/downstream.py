"""Another team's model reads user vectors from Feast, and outlives a retrain of the towers.

It guesses a user's favourite cuisine, on a simulated market. Usage: python downstream.py FOLDER
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from twotower import Project
from twotower.simulator import simulate
from twotower.simulator.simulation import Simulation
from twotower_features.views import repo_folder

END = datetime(2025, 6, 1, tzinfo=UTC)


def published(repo: Path, users: pl.Series) -> tuple[str, np.ndarray]:
    """The release and the vectors, as any Feast client reads them."""
    from feast import FeatureStore

    rows = FeatureStore(repo_path=str(repo)).get_online_features(
        features=["user_embedding:vector", "user_embedding:release"],
        entity_rows=[{"user_id": user} for user in users],
    )
    columns = rows.to_dict()
    return f"release {columns['release'][0]}", np.array(columns["vector"])


def fit(vectors: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A ridge classifier, whose penalty is the variance of an average direction."""
    mean = vectors.mean(axis=0)
    gram = (vectors - mean).T @ (vectors - mean)
    penalty = np.trace(gram) / len(gram) * np.eye(len(gram))
    weights = np.linalg.solve(gram + penalty, (vectors - mean).T @ np.eye(labels.max() + 1)[labels])
    return lambda others: ((others - mean) @ weights).argmax(axis=1)


def favourite_cuisines(market: Simulation) -> pl.DataFrame:
    events = market.events.join(market.items.select("store_id", "cuisine"), on="store_id")
    favourites = events.group_by("customer_id").agg(pl.col("cuisine").mode().min())
    return favourites.sort("customer_id").with_columns(label=pl.col("cuisine").rank("dense"))


def main(folder: Path) -> None:
    today = simulate(events=16_000, users=600, items=200, cities=2, days=60, end=END)
    a_week_ago = pl.col("created_at") < END - timedelta(days=7)
    last_week = replace(today, events=today.events.filter(a_week_ago))
    users = favourite_cuisines(last_week)
    ids, labels = users["customer_id"], users["label"].to_numpy()
    learn, test = slice(0, None, 2), slice(1, None, 2)

    path = last_week.write(folder)
    project = Project(path)
    repo = repo_folder(project.spec, project.settings)
    project.run(local=True)
    first, old = published(repo, ids)
    guess = fit(old[learn], labels[learn])

    # A week later the towers are trained afresh, from other random weights.
    today.write(folder)
    path.write_text(path.read_text() + "training: {seed: 1}\n")
    run = Project(path).run(local=True)
    second, new = published(repo, ids)
    unrotated = new @ project.registry.load(run.record.version).rotation.T

    print("| Fitted on | Given | Accuracy on other users |\n| --- | --- | --- |")
    for fitted_on, given, guesses in (
        (first, first, guess(old[test])),
        (first, second, guess(new[test])),
        (first, f"{second} without the rotation", guess(unrotated[test])),
        (second, second, fit(new[learn], labels[learn])(new[test])),
        ("the labels alone", "nothing", np.bincount(labels[learn]).argmax()),
    ):
        print(f"| {fitted_on} | {given} | {np.mean(guesses == labels[test]):.3f} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
