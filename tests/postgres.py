"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.services import eventually, free_port, program
from twotower_core.privacy import LOOPBACK


def postgres_command(home, password):
    """Make a cluster in a new folder, and give its server's command. It refuses to run as root."""
    binaries = Path(program("initdb")).resolve().parent
    home.mkdir()
    (home / "password").write_text(password)
    unprivileged = []
    if os.geteuid() == 0:
        shutil.chown(home, "nobody")
        unprivileged = [program("setpriv"), "--reuid=nobody", "--regid=65534", "--clear-groups"]
    login = ["-U", "postgres", "--auth=scram-sha-256", f"--pwfile={home / 'password'}"]
    initdb = [binaries / "initdb", "--no-sync", "-E", "UTF8", *login, home / "data"]
    subprocess.run([*unprivileged, *initdb], cwd=home, check=True, capture_output=True)
    return [*unprivileged, binaries / "postgres", "-D", home / "data", "-k", home]


@contextmanager
def postgres_server(password):
    """Yield the port, at which the user `postgres` has this password."""
    with TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        Path(folder).chmod(0o711)
        port = str(free_port())
        command = [*postgres_command(Path(folder, "home"), password), "-h", LOOPBACK, "-p", port]
        is_ready = [program("pg_isready"), "-q", "-h", LOOPBACK, "-p", port, "-U", "postgres"]
        with subprocess.Popen([*command, "-F"], cwd=folder, stderr=subprocess.DEVNULL) as server:
            try:
                eventually(lambda: not subprocess.run(is_ready).returncode, 60)
                yield int(port)
            finally:
                server.send_signal(2)
