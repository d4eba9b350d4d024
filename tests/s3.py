"""A real S3 server for the tests, on loopback. Import the fixture where it is used."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.services import free_port, program, wait_for_port
from twotower_core.privacy import LOOPBACK

SECRET = "s3-Secret-4711"


@dataclass(frozen=True)
class Bucket:
    url: str
    folder: Path  # Where the server keeps its objects.
    server: subprocess.Popen


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """An empty bucket of the test's own, which the environment leads to."""
    from s3fs import S3FileSystem

    port, folder = free_port(), tmp_path_factory.mktemp("s3") / "company"
    folder.mkdir()
    for name, value in {
        "ACCESS_KEY_ID": "key",
        "SECRET_ACCESS_KEY": SECRET,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    S3FileSystem.clear_instance_cache()
    command = [program("rclone"), "serve", "s3", folder.parent, "--auth-key", f"key,{SECRET}"]
    with subprocess.Popen([*command, "--addr", f"{LOOPBACK}:{port}", "--quiet"]) as server:
        try:
            wait_for_port(port, server)
            yield Bucket("s3://company", folder, server)
        finally:
            server.kill()
            S3FileSystem.clear_instance_cache()
