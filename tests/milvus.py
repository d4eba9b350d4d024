"""A real Milvus server, which asks for a token, on loopback.

The server listens on every interface, so it runs in a network namespace that has only its own
loopback. A Unix socket relays its port to ours.
"""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.services import PATH, ROOT, eventually, free_port, program, wait_for_port
from twotower_core.privacy import LOOPBACK
from twotower_core.runtime.child_process import child_process

IN_NAMESPACE = """
ip link set lo up
socat UNIX-LISTEN:"$1",fork,backlog=128 TCP:127.0.0.1:19530,nodelay &
milvus-server --data "$2" --authorization-enabled true --extra-config log.level=warn
"""


@dataclass(frozen=True)
class MilvusServer:
    uri: str
    process: psutil.Process
    token: str = "root:Milvus"

    @property
    def environment(self):
        return {"TWOTOWER_MILVUS_URI": self.uri, "TWOTOWER_MILVUS_TOKEN": self.token}


@contextmanager
def milvus_server(folder, port=None):
    """Yield a `MilvusServer`. It keeps its data and logs in `folder`, and is killed at the end."""
    alone = [program("unshare"), "--user", "--map-root-user", "--net"]
    if subprocess.run([*alone, program("ip"), "link", "set", "lo", "up"]).returncode:
        pytest.skip("This kernel does not let us make network namespaces.")
    port, programs = port or free_port(), folder / "bin"
    folder.mkdir(parents=True, exist_ok=True)
    programs.unlink(missing_ok=True)
    programs.symlink_to(Path(program("milvus-server")).resolve().parents[1] / "unpacked/bin")

    with TemporaryDirectory(prefix="milvus-", dir="/tmp") as short:  # For the socket's path.
        socket, log = Path(short, "socket"), Path(short, "log")
        server = [*alone, "sh", "-ec", IN_NAMESPACE, "sh", socket, folder]
        listen = f"TCP-LISTEN:{port},bind={LOOPBACK},fork,reuseaddr,nodelay,backlog=128"
        relay = [program("socat"), listen, f"UNIX-CONNECT:{socket}"]
        etcd = str(ROOT / "deploy/etcd.yaml")
        environment = {"PATH": PATH, "PYTHONUNBUFFERED": "1", "ETCD_CONFIG_PATH": etcd}

        with child_process(server, environment, log) as keeper:

            def started():
                assert keeper.poll() is None, log.read_text()
                return re.search(r"Process: +(\d+)\n", log.read_text())

            process = psutil.Process(int(eventually(started, 180)[1]))
            with child_process(relay, environment, log) as relaying:
                wait_for_port(port, relaying)
                yield MilvusServer(f"http://{LOOPBACK}:{port}", process)
