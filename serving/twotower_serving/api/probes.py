"""The routes that tell how the server is. They share no queue or thread with other requests."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from twotower_serving.api.health import Health
from twotower_serving.api.json_route import PROBLEMS
from twotower_serving.api.metrics import Metrics
from twotower_serving.api.work_queue import ThreadQueue
from twotower_serving.retrieval.responses import Readiness


def add_probes(router: APIRouter, health: Health, metrics: Metrics) -> None:
    reloader, scrapes = health.reloader, ThreadQueue(threads=2)

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive."""
        return {"status": "alive"}

    @router.get("/readyz", responses={503: PROBLEMS[503]})
    async def readyz() -> Readiness:
        """A release is loaded. A degraded server is still ready."""
        retriever = reloader.retriever()
        return {
            "release": retriever.index.version,
            "alias": reloader.alias,
            "index": retriever.index.name,
            "search": retriever.search.mode,
            "degraded": health.faults(),
        }

    @router.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Counts and latencies of all workers, in Prometheus's text format."""
        return Response(await scrapes.run(metrics.text), media_type=CONTENT_TYPE_LATEST)
