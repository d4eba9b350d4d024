"""Programs that cannot outlive the process that started them, even if it dies of `kill -9`.

The program runs under a small keeper, which leads a new session and reads a pipe from the starter.
When the pipe closes or the program exits, the keeper ends whatever is left in its session.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

GRACE_SECONDS = 10


@contextmanager
def child_process(
    command: Sequence[str | Path], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command`, appending its output to `log`, until it exits or the block ends.

    Yields the keeper, which exits with the program's status once all of its processes are gone.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield keeper
    finally:
        ask_to_stop(keeper)
        keeper.wait()


def ask_to_stop(keeper: subprocess.Popen[bytes]) -> None:
    """Ask the program to stop, without waiting for it."""
    assert keeper.stdin
    keeper.stdin.close()


def _keep(command: Sequence[str]) -> int:
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_with_starter() -> None:
        os.read(sys.stdin.fileno(), 1)
        program.terminate()
        with suppress(subprocess.TimeoutExpired):
            program.wait(GRACE_SECONDS)
        program.kill()

    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    threading.Thread(target=stop_with_starter, daemon=True).start()
    status = program.wait()
    while stragglers := [pid for pid in psutil.pids() if _is_straggler(pid)]:
        for pid in stragglers:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return status if status >= 0 else 128 - status


def _is_straggler(pid: int) -> bool:
    try:
        in_session = pid not in (0, os.getpid()) and os.getsid(pid) == os.getpid()
        return in_session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except OSError, psutil.Error:
        return False


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
