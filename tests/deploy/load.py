"""Clients that keep reading from and posting events to some servers, and note all that happens."""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import requests

from tests.conftest import END

PAUSE_SECONDS = 0.03  # Between one client's calls, to leave the cores some time for the pipeline.


class Load:
    def __init__(self, servers, key, bodies, item_ids):
        self.servers, self.bodies, self.item_ids = servers, bodies, item_ids
        self.headers = {"X-API-Key": key}
        self.dead = set()  # Servers whose reads may fail.
        self.failures = []
        self.answers = {server: [] for server in servers}  # Each a question and its answer.
        self.acknowledged = {server: [] for server in servers}  # Each a user and an item.
        self._stopping = threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(2 * len(self.servers)) as pool:
            jobs = itertools.product((self._read, self._write), self.servers)
            clients = [pool.submit(client, server) for client, server in jobs]
            try:
                yield
            finally:
                self._stopping.set()
        for client in clients:
            client.result()

    def post(self, server, route, body, client=requests):
        url = f"{self.servers[server]}/v1/{route}"
        return client.post(url, json=body, headers=self.headers, timeout=120)

    def lost_events(self, server):
        """The acknowledged events whose items a server still takes to be new to their users."""
        posted, lost = defaultdict(list), []
        for user, item in itertools.chain(*self.acknowledged.values()):
            posted[user].append(item)
        for user, items in posted.items():
            body = {"user_id": user, "item_ids": items, "only_new": True, "lat": 0, "lon": 1}
            lost += [(user, item["id"]) for item in self.post(server, "rank", body).json()["items"]]
        return lost

    def _read(self, server):
        with requests.Session() as client:
            for question, body in itertools.cycle(self.bodies.items()):
                if self._stopping.wait(PAUSE_SECONDS):
                    return
                was_dead = server in self.dead
                try:
                    reply = self.post(server, question[0], body, client)
                except requests.RequestException as error:
                    failure = repr(error)
                else:
                    if reply.ok:
                        self.answers[server].append((question, reply.json()))
                        continue
                    failure = f"{reply.status_code} {reply.text}"
                if not was_dead and server not in self.dead:
                    self.failures.append((server, question, failure))

    def _write(self, server):
        """Post events, each its user's only one with that item."""
        with requests.Session() as client:
            for number, item in ((n, item) for n in itertools.count() for item in self.item_ids):
                if self._stopping.wait(5 * PAUSE_SECONDS):
                    return
                user, time = f"{server} {number}", (END - timedelta(days=20)).isoformat()
                body = {"events": [{"user_id": user, "item_id": item, "time": time}]}
                with suppress(requests.RequestException):
                    if self.post(server, "events", body, client).ok:
                        self.acknowledged[server].append((user, item))
