"""Freeze a small home, and what it answers, as the twotower that is installed stores it.

    python tests/released/freeze.py /srv/twotower/eats tests/released/format-1.tar.xz

Run it once for each released format. MLflow records the folder, so give it a neutral one.
"""

import json
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import polars as pl
import yaml

from twotower import Project, RecommendRequest
from twotower.simulator import simulate

END = datetime(2025, 6, 1, tzinfo=UTC)
EVENT = {"customer_id": "user_id", "store_id": "item_id", "created_at": "time", "action": "kind"}
FEATURES = [
    *(f"user_history:{name}" for name in ("item_ids", "times", "kinds", "event_count")),
    "user_profile:plan",
    "user_embedding:vector",
    "user_embedding:release",
]


def feeds(project, requests, search="memory"):
    with project.open(search=search) as live:
        answers = [live.recommend(RecommendRequest(**request)) for request in requests]
    return [
        {key: each[key] for key in ("release", "degraded", "cold", "items")} for each in answers
    ]


def model_vectors(project, version, inputs):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{project.status().home}/mlflow/mlflow.db")
    try:
        model = mlflow.pyfunc.load_model(f"models:/{project.spec.name}/{version}")
    finally:
        mlflow.set_tracking_uri(None)
    return [model.predict(each).tolist() for each in inputs]


def feast_features(project, users, labelled_at):
    import pandas as pd
    from feast import FeatureStore

    store = FeatureStore(repo_path=project.status().feast_repo)
    online = store.get_online_features(FEATURES, [{"user_id": user} for user in users]).to_dict()
    labels = pd.DataFrame({"user_id": users, "event_timestamp": pd.Timestamp(labelled_at)})
    offline = store.get_historical_features(labels, ["user_history:event_count"]).to_arrow()
    return {"online": online, "offline": offline["event_count"].to_pylist()}


@contextmanager
def serving(spec, port=8765):
    command = [sys.executable, "-P", "-m", "twotower", "serve", spec, "--port", str(port)]
    with subprocess.Popen(command) as server, httpx.Client(trust_env=False) as client:
        client.base_url = f"http://127.0.0.1:{port}"
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/readyz").is_success:
                        break
                time.sleep(0.2)
            yield lambda route, **body: client.post(f"/v1/{route}", json=body).raise_for_status()
        finally:
            server.terminate()


def main(folder, archive):
    market = simulate(events=1500, users=60, items=50, cities=1, days=40, end=END)
    spec = market.write(folder)
    small = {"model": {"dimensions": 8}, "gate": {"min_sessions": 20}}
    spec.write_text(yaml.safe_dump(yaml.safe_load(spec.read_text()) | small, sort_keys=False))
    project = Project(spec)
    for until in (END - timedelta(days=8), END):
        market.events.filter(pl.col("created_at") < until).write_parquet(folder / "events.parquet")
        project.run(local=True)

    last = market.events.sort("created_at").unique("customer_id", keep="last", maintain_order=True)
    last = last.tail(8).rename(EVENT).with_columns(pl.col("time").dt.to_string("iso:strict"))
    users, stores = last["user_id"].to_list(), last["item_id"].to_list()
    evening = (END + timedelta(hours=23)).isoformat()
    requests = [
        {**place, "time": evening, "k": 20, **extra}
        for place in last.select("user_id", "lat", "lon").to_dicts()
        for extra in ({}, {"only_new": True}, {"query": "pizza", "context": {"platform": "ios"}})
    ]
    closed = feeds(project, requests[:1])[0]["items"][0]["id"]
    with serving(spec) as post:
        post("events", events=[{"user_id": users[0], "item_id": stores[3], "time": f"{END}"}])
        post("events/retract", events=last[1].select(*EVENT.values()).to_dicts())
        post("items/close", item_ids=[closed])
    project.erase(users[2])

    inputs = [{"item_id": stores[:3]}, {"item_ids": [stores[:2]], "time": [END]}]
    now = datetime.now(UTC).isoformat()
    expected = {
        "users": users,
        "stores": stores,
        "closed": closed,
        "erased": users[2],
        "requests": requests,
        "feeds": {"2": feeds(project, requests)},
        "vectors": {version: model_vectors(project, version, inputs) for version in "12"},
        "labelled_at": now,
        "feast": feast_features(project, users, now),
    }

    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name.endswith((".log", "__pycache__")) else member

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, ".", filter=anonymous)
        project.rollback()
        expected["feeds"]["1"] = feeds(project, requests)
        (folder / "expected.json").write_text(json.dumps(expected))
        tar.add(folder / "expected.json", "expected.json", filter=anonymous)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
