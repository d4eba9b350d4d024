"""`twotower serve`: the socket and the workers. The parent of several imports nothing heavy."""

import errno
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.supervisors import Multiprocess

from twotower_core.errors import InputError, TwotowerError
from twotower_core.privacy import LOOPBACK
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.operations import SearchMode
from twotower_serving.api import json_log
from twotower_serving.api.auth import is_loopback
from twotower_serving.api.protocol import LimitedProtocol

if TYPE_CHECKING:
    from fastapi import FastAPI

_log = logging.getLogger(__name__)


def serve(
    spec_path: str | Path,
    *,
    host: str = LOOPBACK,
    port: int = 8000,
    search: SearchMode | None = None,
    alias: str = "champion",
    workers: int = 1,
) -> None:
    """Answer until SIGINT or SIGTERM, then finish the requests in hand and return."""
    spec = Spec.load(spec_path)
    settings = Settings.from_environment(spec)
    if not settings.api_key and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host}. Set TWOTOWER_API_KEY, or serve on {LOOPBACK}."
        )
    config = uvicorn.Config(
        partial(_worker, spec, settings, alias, search or spec.serving.search, workers > 1),
        factory=True,
        workers=workers,
        lifespan="on",
        http=LimitedProtocol,
        ws="none",
        log_config=json_log.CONFIG,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than a load balancer's, so that it hangs up first.
        timeout_graceful_shutdown=10,
        timeout_worker_healthcheck=120,
    )
    with _listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _log.info("Listening at %s, with the API's docs at /docs.", url, extra={"url": url})
        if workers == 1:
            _run_here(config, listener)
        else:
            with tempfile.TemporaryDirectory(dir=settings.folder("metrics")) as counts:
                os.environ["PROMETHEUS_MULTIPROC_DIR"] = counts
                Multiprocess(config, [listener]).run()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is taken. Choose another with --port.") from None
        raise InputError(f"Cannot listen on {host} port {port}: {error}.") from None


def _run_here(config: uvicorn.Config, listener: socket.socket) -> None:
    server = uvicorn.Server(config)
    # Once it has stopped, uvicorn raises the signal again. Being told to stop is no failure.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.run([listener])
        if not server.started:
            raise TwotowerError("The server did not start. Its log has the cause.")


def _worker(
    spec: Spec, settings: Settings, alias: str, search: SearchMode, several: bool
) -> FastAPI:
    from twotower_serving.api.app import create_app
    from twotower_serving.retrieval.reloader import ReleaseReloader

    if several:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    return create_app(ReleaseReloader(spec, settings, alias, search), several)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
