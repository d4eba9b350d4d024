"""twotower as a user runs it: `run --local`, then `serve`, then a task's later events over HTTP."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import yaml

from benchmarks.tasks import FeedQuery, K, Task, save_result
from twotower.pipeline.run_record import RunRecord
from twotower_core.runtime.child_process import child_process
from twotower_serving.registry.versions import CHALLENGER
from twotower_training.evaluation.results import similarity_alone

TWOTOWER = (sys.executable, "-m", "twotower")
EDGE_KM = 0.01  # An item this close to the radius may fall on either side of it.
EVENTS_AT_ONCE = 1000


class Client:
    """A `Method` that first tells the server of all that happened before each question."""

    def __init__(self, task: Task, server: HTTPConnection) -> None:
        self.task, self.server, self.told = task, server, 0
        self.row_of = {item: row for row, item in enumerate(task.items["item_id"])}
        self.events = task.later.drop("row", "second").with_columns(
            pl.col("time").dt.to_string("%Y-%m-%dT%H:%M:%SZ")
        )

    def __call__(self, question: FeedQuery, only_new: bool) -> np.ndarray:
        for events in self.events[self.told : question.position].iter_slices(EVENTS_AT_ONCE):
            self._post("/v1/events", {"events": events.to_dicts()})
        self.told = question.position
        moment = datetime.fromtimestamp(question.second, UTC).isoformat()
        request = {"user_id": question.user, "time": moment, "k": K, "only_new": only_new}
        answer = self._post("/v1/recommend", request | question.place)
        feed = np.array([self.row_of[item["id"]] for item in answer["items"]], int)
        if fault := self._fault(question, only_new, feed):
            sys.exit(f"The answer to {request | question.place} has {fault}.")
        return feed

    def _fault(self, question: FeedQuery, only_new: bool, feed: np.ndarray) -> str | None:
        owed = question.rows(only_new)
        if len(set(feed)) < len(feed):
            return "an item twice"
        if only_new and np.isin(feed, question.history).any():
            return "an item that is not new"
        if question.km is not None:
            if (question.km[feed] > self.task.radius_km + EDGE_KM).any():
                return "an item out of reach"
            owed = owed[question.km[owed] < self.task.radius_km - EDGE_KM]
        return None if min(K, len(owed)) <= len(feed) <= K else "the wrong number of items"

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        self.server.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        reply = self.server.getresponse()
        content = reply.read()
        if reply.status >= 300:
            sys.exit(f"POST {path} answered {reply.status}: {content[:300]!r}")
        return json.loads(content or "null")


def run_ours(folder: Path, out: Path, *, seed: int, requests: int, only_new: bool) -> None:
    task = Task.load(folder)
    with tempfile.TemporaryDirectory() as scratch:
        spec = _copy_spec(folder, Path(scratch), seed)
        environment = os.environ | {"TWOTOWER_HOME": f"{scratch}/home"}
        command = [*TWOTOWER, "run", spec, "--local", "--json"]
        record = RunRecord.model_validate_json(subprocess.check_output(command, env=environment))
        with _serving(spec, environment) as server:
            outcomes = task.measure(Client(task, server), requests, only_new)
    own_window = {
        f"on the run's own window, {name}": " / ".join(
            f"{record.evaluation.mean(method, f'recall@{k}'):.3f}" for k in (10, K)
        )
        for name, method in (
            ("in full", CHALLENGER),
            ("by similarity", similarity_alone(CHALLENGER)),
        )
    }
    save_result(out, outcomes, record.training.cpu_seconds, own_window)


def _copy_spec(folder: Path, scratch: Path, seed: int) -> Path:
    spec = yaml.safe_load((folder / "spec.yaml").read_text())
    for table in ("events", "items"):
        spec[table]["path"] = str((folder / spec[table]["path"]).resolve())
    spec.setdefault("training", {})["seed"] = seed
    (scratch / "spec.yaml").write_text(yaml.safe_dump(spec))
    return scratch / "spec.yaml"


@contextmanager
def _serving(spec: Path, environment: dict[str, str]) -> Iterator[HTTPConnection]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = spec.with_name("serve.log")
    command = [*TWOTOWER, "serve", spec, "--port", str(port), "--search", "memory"]  # Same feeds.
    with child_process(command, environment, log) as process:
        while not _is_ready(port):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.5)
        yield HTTPConnection("127.0.0.1", port, timeout=120)


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        server = HTTPConnection("127.0.0.1", port, timeout=10)
        server.request("GET", "/readyz")
        return server.getresponse().status == 200
    return False
