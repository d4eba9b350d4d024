import os
import subprocess
import sys
import zipfile

import pytest

from tests.services import ROOT


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    packages = sorted(path.name for path in site.iterdir() if "dist-info" not in path.name)
    assert packages == [
        "twotower",
        *(f"twotower_{part}" for part in ("core", "dags", "features", "serving", "training")),
    ]

    demo = subprocess.run(
        [sys.executable, "-m", "twotower", "demo", "--local"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "simulated" in demo.stderr
    assert "The feed of user" in demo.stdout
    assert "Warning" not in demo.stderr
