"""Milvus Lite's one owner per home.

Two processes cannot open one database, so whoever needs it first starts an owner on loopback.
Every client holds a shared lock, and the owner exits once it can take that lock alone.
"""

import gc
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from twotower_core.errors import TwotowerError
from twotower_core.privacy import LOOPBACK
from twotower_core.runtime.files import write_text
from twotower_core.runtime.locks import is_free, lock, try_lock
from twotower_core.settings import Settings

_CLIENTS, _OWNER, _STARTING = "clients.lock", "owner.lock", "starting.lock"
_ADDRESS, _LOG = "address", "owner.log"
_START_SECONDS, _EXIT_SECONDS = 120, 10
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # By default each of gRPC's threads keeps what it freed, so memory rises with every index.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
}


@contextmanager
def connect(settings: Settings) -> Iterator[str]:
    """The URI of the Milvus in the settings, or of the home's own, which runs while it is held."""
    if settings.milvus_uri:
        yield settings.milvus_uri
        return
    folder = settings.folder("milvus")
    try:
        with lock(folder / _CLIENTS, shared=True):
            yield _find_or_start(folder)
    finally:
        _see_out(folder)


def _find_or_start(folder: Path) -> str:
    started = False
    deadline = time.monotonic() + _START_SECONDS
    with lock(folder / _STARTING):
        while time.monotonic() < deadline:
            if ownership := try_lock(folder / _OWNER):
                with ownership:
                    if started:
                        break
                    (folder / _ADDRESS).unlink(missing_ok=True)
                    _start(folder, ownership)
                started = True
            elif (folder / _ADDRESS).exists():
                return (folder / _ADDRESS).read_text()
            time.sleep(0.02)
    raise TwotowerError(f"Milvus Lite did not start. Its log is {folder / _LOG}.")


def _start(folder: Path, ownership: BinaryIO) -> None:
    """Start an owner, which inherits the lock and outlives this client in a session of its own."""
    with (folder / _LOG).open("wb") as log:
        owner = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | _ENVIRONMENT,
            pass_fds=[ownership.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=owner.wait, daemon=True).start()


def _see_out(folder: Path) -> None:
    """If this was the last client, wait for the owner to exit, to leave no process behind."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline and not is_free(folder / _OWNER):
        if not is_free(folder / _CLIENTS) and is_free(folder / _CLIENTS, shared=True):
            return
        time.sleep(0.02)


def _own(folder: Path) -> None:
    from milvus_lite.adapter.grpc.server import start_server_in_thread

    server, database, port = start_server_in_thread(str(folder / "data"), host=LOOPBACK)
    gc.freeze()
    write_text(folder / _ADDRESS, f"http://{LOOPBACK}:{port}")
    with lock(folder / _CLIENTS):
        (folder / _ADDRESS).unlink(missing_ok=True)
        server.stop(grace=None).wait()
        database.close()
        os._exit(0)  # Both locks go with the process, and no sooner.


if __name__ == "__main__":
    _own(Path(sys.argv[1]))
