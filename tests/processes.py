"""What the tests observe from outside: processes, sockets and Airflow's REST API."""

import ipaddress
import uuid
from contextlib import contextmanager, suppress

import psutil
import requests
import yaml

from tests.services import eventually


class Family:
    """The processes that inherit a mark, however they are orphaned or renamed."""

    def __init__(self):
        self.environment = {"FAMILY": uuid.uuid4().hex, "SPT_NOENV": "1"}

    def alive(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FAMILY") == self.environment["FAMILY"]
        ]

    def beyond_loopback(self):
        found = []
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                ends = [end for c in process.net_connections() for end in (c.laddr, c.raddr) if end]
                found += [(process.cmdline(), end) for end in ends if not is_loopback(end.ip)]
        return found


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@contextmanager
def stalled(pid):
    """Stop a process and its descendants for a block: its connections stay open, unanswered."""
    parent = psutil.Process(pid)
    family = [parent, *parent.children(recursive=True)]
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in family:
            process.resume()


def edit_spec(path, **sections):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | sections))
    return path


def logged_in(airflow, password):
    reply = requests.post(f"{airflow}/auth/token", json={"username": "admin", "password": password})
    session = requests.Session()
    session.headers["Authorization"] = f"Bearer {reply.json()['access_token']}"
    return session


class Dag:
    def __init__(self, session, airflow, name):
        self.session, self.name, self.url = session, name, f"{airflow}/api/v2/dags/{name}"

    def call(self, method, path, **body):
        reply = self.session.request(method, self.url + path, json=body or None)
        assert reply.ok, reply.text
        return reply.json()

    def runs(self):
        return self.call("GET", "/dagRuns?order_by=id")["dag_runs"]

    def states(self, run):
        tasks = self.call("GET", f"/dagRuns/{run}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in tasks}

    def finished(self, number):
        """Wait for the DAG's run of that number to end, and return it."""

        def ended():
            runs = self.runs()[number - 1 :]
            return runs and runs[0]["state"] in ("success", "failed") and runs[0]

        return eventually(ended)

    def succeeds(self, number):
        run = self.finished(number)
        states = self.states(run["dag_run_id"])
        assert set(states.values()) == {"success"}, (states, run["note"])
        return run
