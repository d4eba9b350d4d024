"""What serving tests do again and again."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import httpx
import psutil

from tests.services import free_port
from twotower_serving.registry.versions import Registry


def post(client, route, body):
    reply = client.post(f"/v1/{route}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def ids(answer):
    return [item["id"] for item in answer["items"]]


def eventually(check, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def register(home, release, damage=lambda folder: None):
    """Add a version to the registry, with no index. Returns its number."""
    model = home.path.parent / uuid.uuid4().hex
    folder = model / "artifacts" / "release"
    release.save(folder)
    damage(folder)
    registry = Registry(home.spec, home.settings)
    return registry.register(model.name, model, folder, {}).number


def milvus_owners(settings):
    """The Milvus Lite processes of one test's own home."""
    mark = ["twotower_serving.index.milvus.lite", str(settings.home / "milvus")]
    everyone = psutil.process_iter(["cmdline"])
    return [each for each in everyone if (each.info["cmdline"] or [])[-2:] == mark]


@contextmanager
def serving(home, *options, **environment):
    """`twotower serve` as a process. Yields it and a client once a release is loaded."""
    port = free_port()
    command = [sys.executable, "-m", "twotower", "serve", home.path, "--port", str(port), *options]
    with (
        (home.path.parent / "serve.log").open("w") as log,
        subprocess.Popen(command, env=os.environ | environment, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):

        def ready():
            assert process.poll() is None
            try:
                return client.get("/readyz").is_success
            except httpx.ConnectError:
                return False

        try:
            eventually(ready)
            yield process, client
        finally:
            process.terminate()
