import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest

from tests.services import PATH, ROOT, program

pytestmark = pytest.mark.slow


def test_data_steps_and_training_spread_over_two_hosts_and_outlive_one():
    alone = [
        program("unshare"),
        "--user",
        "--map-root-user",
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ]
    if subprocess.run([*alone, program("ip"), "link", "add", "type", "veth"]).returncode:
        pytest.skip("This kernel does not let us make network namespaces.")
    with TemporaryDirectory(prefix="two-", dir="/tmp") as folder:  # Short, for Ray's sockets.
        scenario = [sys.executable, "-m", "tests.deploy.two_hosts", folder]
        subprocess.run(
            [*alone, *scenario], cwd=ROOT, env=os.environ | {"PATH": PATH}, timeout=900, check=True
        )
