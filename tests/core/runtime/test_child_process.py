import os
import subprocess
import sys

from tests.processes import Family
from tests.services import eventually
from twotower_core.runtime.child_process import child_process

# It leaves behind a child that ignores SIGTERM.
SLOPPY = "(trap '' TERM; echo started; exec sleep 600) & "


def test_a_program_takes_its_orphans_with_it_and_keeps_its_status(tmp_path):
    family = Family()
    command = ["sh", "-c", SLOPPY + "sleep 0.1; exit 7"]
    with child_process(command, os.environ | family.environment, tmp_path / "log") as keeper:
        assert keeper.wait() == 7
    assert (tmp_path / "log").read_text() == "started\n"
    assert family.alive() == []


def test_nothing_survives_kill_9_of_the_starter(tmp_path):
    family, log = Family(), tmp_path / "log"
    log.touch()
    script = f"""
import os, pathlib
from twotower_core.runtime.child_process import child_process
log = pathlib.Path({str(log)!r})
with child_process(["sh", "-c", {SLOPPY + "wait"!r}], os.environ, log) as keeper:
    keeper.wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | family.environment) as p:
        eventually(log.read_text)
        assert len(family.alive()) == 4
        p.kill()
    eventually(lambda: not family.alive(), 30)
