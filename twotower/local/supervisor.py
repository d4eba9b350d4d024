"""Keeps a set of services running, and stops them together."""

import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import requests

from twotower.local.services import Service, local_session
from twotower_core.errors import TwotowerError
from twotower_core.runtime.child_process import ask_to_stop, child_process

START_SECONDS = 300
SETTLED_SECONDS = 60  # A service that dies sooner than this would only die again.


@dataclass(frozen=True)
class _Running:
    keeper: subprocess.Popen[bytes]
    since: float


class Supervisor(ExitStack):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._running: dict[Service, _Running] = {}

    def start(self, service: Service) -> None:
        keeper = self.enter_context(
            child_process(service.command, service.environment, service.log)
        )
        self._running[service] = _Running(keeper, time.monotonic())
        self.callback(self._let_all_go)

    def run(self, program: Service) -> None:
        """Run a program to its end."""
        with child_process(program.command, program.environment, program.log) as keeper:
            if keeper.wait():
                raise TwotowerError(f"{program.name} command failed. Its log is {program.log}.")

    def wait_until_healthy(self) -> None:
        for service in list(self._running):
            if service.health:
                self.wait_for(service.health, local_session(), service)

    def wait_for(self, url: str, session: requests.Session, service: Service) -> None:
        """Wait for a URL to answer 200, which is up to `service`."""
        deadline = time.monotonic() + START_SECONDS
        while not _answers(url, session):
            if time.monotonic() > deadline:
                raise TwotowerError(f"{service.name} did not start. Its log is {service.log}.")
            self.watch(0.25)

    def watch(self, seconds: float) -> None:
        """Wait, and then restart whatever has died."""
        time.sleep(seconds)
        for service, running in list(self._running.items()):
            if running.keeper.poll() is None:
                continue
            if time.monotonic() - running.since < SETTLED_SECONDS:
                raise TwotowerError(f"{service.name} stopped. Its log is {service.log}.")
            self._say(f"{service.name} stopped, and is starting again. Its log is {service.log}.")
            self.start(service)

    def _let_all_go(self) -> None:
        for running in self._running.values():
            ask_to_stop(running.keeper)


def _answers(url: str, session: requests.Session) -> bool:
    try:
        return session.get(url, timeout=10).ok
    except requests.RequestException:
        return False
