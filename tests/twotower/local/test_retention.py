import os
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.services import eventually, free_port
from twotower.local import retention, scheduler
from twotower.local.airflow import Airflow
from twotower.local.supervisor import Supervisor
from twotower_core.errors import InputError
from twotower_core.settings import Settings


def ago(days):
    return datetime.now(UTC) - timedelta(days)


def written(file, days_ago):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("a line\n")
    os.utime(file, (ago(days_ago).timestamp(),) * 2)
    return file


def test_only_old_logs_go_and_no_link_is_followed(tmp_path):
    root = tmp_path / "logs"
    written(root / "dag/old/task/1.log", 31)
    written(root / "dag/cleared/task/1.log", 31)
    kept = [written(root / "dag/cleared/task/2.log", 29), written(root / "dag/notes.txt", 99)]
    kept.append(written(tmp_path / "elsewhere/1.log", 99))
    (root / "link").symlink_to(tmp_path / "elsewhere")
    for _ in range(2):
        retention.delete_logs(root, ago(30))
        assert {file for file in tmp_path.rglob("*") if file.is_file()} == set(kept)
    assert not (root / "dag/old").exists()


def test_a_large_log_is_cut_while_its_service_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_MOST_LOG_BYTES", 4)
    with (tmp_path / "api-a.b.log").open("ab", buffering=0) as service:
        for line in (b"1234", b"56", b"abcde", b"f"):
            service.write(line)
            retention.rotate_logs(tmp_path)
    contents = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert contents == {"api-a.b.log": "f", "api-a.b.log.1": "bcde"}


@pytest.mark.parametrize("days", ["0", "-1", "1.5", "month", "9" * 12])
def test_days_that_make_no_sense_are_refused(days, monkeypatch):
    monkeypatch.setenv(retention.KEEP_DAYS, days)
    with pytest.raises(InputError, match="whole number"):
        retention.days_to_keep()


@pytest.mark.parametrize(("days", "pruned"), [("", []), ("7", [True])])
def test_somebodys_own_airflow_is_pruned_only_if_they_ask(days, pruned, monkeypatch):
    calls = []
    monkeypatch.setenv(retention.KEEP_DAYS, days)
    monkeypatch.setattr(scheduler, "LIBRARIES", ())
    monkeypatch.setattr(scheduler, "prune_daily", lambda: calls.append(True))
    monkeypatch.setattr("runpy.run_module", lambda *_, **__: None)
    monkeypatch.setattr("sys.argv", ["scheduler"])
    scheduler.main()
    assert calls == pruned


@pytest.mark.slow
def test_the_scheduler_of_up_prunes_logs_and_runs_after_a_month(tmp_path):
    airflow = Airflow(Settings(home=tmp_path), free_port(), [], [])
    home = Path(airflow.install().environment["AIRFLOW_HOME"])
    names = ["dag_id=a/run_id={}/task_id=t/attempt=1.log", "dag_processor/{}/folder/a.py.log"]
    logs = {age: [written(home / "logs" / n.format(age), age) for n in names] for age in (29, 31)}
    with Supervisor(print) as services:
        services.run(airflow.install())
        with closing(
            sqlite3.connect(home / "airflow.db", timeout=60, isolation_level=None)
        ) as database:
            for age in logs:
                database.execute(
                    "INSERT INTO dag_run (dag_id, run_id, run_type, state, start_date, run_after)"
                    " VALUES ('a', ?1, 'scheduled', 'success', ?2, ?2)",
                    (age, f"{ago(age):%F %T.%f}"),
                )
            services.start(airflow.services()[-1])
            runs = "SELECT run_id FROM dag_run"
            eventually(lambda: database.execute(runs).fetchall() == [("29",)], 300)
    assert [log.exists() for log in (*logs[29], *logs[31])] == [True, True, False, False]
