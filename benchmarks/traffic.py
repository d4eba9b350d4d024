"""Servers as processes, and a client that costs little beside them."""

import itertools
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import httptools
import numpy as np
import psutil

from twotower_core.privacy import LOOPBACK


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int


@contextmanager
def started(*arguments: object) -> Iterator[Server]:
    """Run `python -m ARGUMENTS PORT` until the block ends. It is entered once HTTP is answered."""
    with socket.create_server((LOOPBACK, 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), str(port)]
    with subprocess.Popen(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) as process:
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{arguments[0]} did not start.")
                time.sleep(0.1)
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()


def _is_ready(port: int) -> bool:
    try:
        with closing(HTTPConnection(LOOPBACK, port)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status != 503
    except ConnectionError:
        return False


class Client:
    """One kept-alive connection. `http.client` would add a fifth of a millisecond to each call."""

    def __init__(self, server: Server) -> None:
        self._socket = socket.create_connection((LOOPBACK, server.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._parser = httptools.HttpResponseParser(self)

    def post(self, path: str, body: bytes) -> bytes:
        """The answer. Any status but 200 raises `ConnectionError`."""
        self._answer, self._complete = b"", False
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._socket.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        while not self._complete and (received := self._socket.recv(1 << 16)):
            self._parser.feed_data(received)
        if not self._complete or self._parser.get_status_code() != 200:
            raise ConnectionError(f"{path} answered {self._answer[:300]!r}")
        return self._answer

    def on_body(self, body: bytes) -> None:
        self._answer += body

    def on_message_complete(self) -> None:
        self._complete = True

    def close(self) -> None:
        self._socket.close()


def latencies_ms(
    server: Server, path: str, bodies: Sequence[bytes], seconds: float, rate: float | None = None
) -> np.ndarray:
    """One call after another, or at an even `rate`: a late call's wait then counts as well."""
    latencies, first = [], random.randrange(len(bodies))
    with closing(Client(server)) as client:
        begun = time.perf_counter()
        for count, body in enumerate(itertools.cycle([*bodies[first:], *bodies[:first]])):
            start = time.perf_counter()
            if start > begun + seconds and count >= 2:
                break
            if rate and (wait := begun + count / rate - start) > 0:
                time.sleep(wait)
                start = time.perf_counter()
            elif rate:
                start += wait
            client.post(path, body)
            latencies.append(time.perf_counter() - start)
    return 1000 * np.array(latencies)


def peak_rate(
    server: Server, path: str, bodies: Sequence[bytes], seconds: float, clients: int
) -> float:
    """Requests a second with several callers at once."""
    begun = time.perf_counter()
    with ThreadPoolExecutor(clients) as callers:
        shares = (bodies[n::clients] for n in range(clients))
        runs = callers.map(lambda own: latencies_ms(server, path, own, seconds), shares)
        return sum(map(len, runs)) / (time.perf_counter() - begun)
