"""Prometheus metrics. With several workers, counts are shared through files and summed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from twotower_core.errors import TwotowerError
from twotower_features.materialization.materialize import materialized_through, newest_event
from twotower_features.online.patience import waiting_at_most
from twotower_serving.api.health import Health
from twotower_serving.retrieval.responses import Degradation, Fault, Feed, Vectors

_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_STORE_SECONDS = 0.25
_AGES = {
    "feature": "Since the features were last brought up to date.",
    "newest_event": "Since the newest event in the tables behind the features.",
    "catalogue": "Since the served catalogue was read.",
    "model": "Since the newest event that the model learned from.",
}


class Metrics:
    def __init__(self, health: Health, shared: bool) -> None:
        self._scraped = CollectorRegistry()
        self._scraped.register(_State(health))
        if shared:
            MultiProcessCollector(self._scraped)  # type: ignore[no-untyped-call]
        own = None if shared else self._scraped

        def counter(name: str, about: str, label: str) -> Counter:
            return Counter(f"twotower_{name}", about, [label], registry=own)

        latency = Histogram(
            "twotower_request_seconds",
            "Time to answer.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=own,
        )
        self._latency = cache(latency.labels)
        self._answers = cache(counter("answers", "Answers given.", "release").labels)
        self._cold = cache(counter("cold_answers", "Feeds without a history.", "release").labels)
        degraded = counter("degraded_answers", "Answers that had to do without.", "fault")
        self._degraded = cache(degraded.labels)
        for fault in get_args(Degradation):
            self._degraded(fault)

    def timed(self, route: str, status: int, seconds: float) -> None:
        self._latency(route, status).observe(seconds)

    def answered(self, answer: Feed | Vectors) -> None:
        self._answers(answer["release"]).inc()
        self._cold(answer["release"]).inc(bool(answer.get("cold")))
        for fault in answer["degraded"]:
            self._degraded(fault).inc()

    def text(self) -> bytes:
        return generate_latest(self._scraped)


class _State(Collector):
    """What the worker that is scraped has loaded. Workers agree within a poll of each other."""

    def __init__(self, health: Health) -> None:
        self._health, self._reloader = health, health.reloader
        self._noted: dict[str, datetime | None] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        loaded, health, times = self._reloader.loaded, self._health, self._noted_times()
        yield GaugeMetricFamily("twotower_ready", "1 once a release is loaded.", bool(loaded))
        faults = health.faults()
        yield _gauge(
            "degraded",
            "1 while the server does without.",
            "fault",
            {fault: fault in faults for fault in get_args(Fault)},
        )
        waiting = {"reads": health.reads.waiting, "writes": health.writes.waiting}
        yield _gauge("waiting_requests", "Requests that wait for their turn.", "queue", waiting)
        if loaded:
            version = {self._reloader.alias: int(loaded.index.version)}
            yield _gauge("release", "The version being served.", "alias", version)
            times["catalogue"] = loaded.index.snapshot.as_of
            times["model"] = loaded.index.release.trained_through
        for name, then in times.items():
            if then:
                age = time.time() - then.timestamp()
                yield GaugeMetricFamily(f"twotower_{name}_age_seconds", _AGES[name], age)

    def _noted_times(self) -> dict[str, datetime | None]:
        """The times that the online store has, or while it is slow or down, last had."""
        spec, settings = self._reloader.spec, self._reloader.settings
        if not self._reloader.features.breaker.trouble:
            with suppress(TwotowerError), waiting_at_most(_STORE_SECONDS):
                self._noted["feature"] = materialized_through(spec, settings)
                self._noted["newest_event"] = newest_event(spec, settings)
        return dict(self._noted)


def _gauge(name: str, about: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"twotower_{name}", about, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
