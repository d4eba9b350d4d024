"""Jobs on an existing Ray cluster, whose nodes have this package installed."""

import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import FrameType

from ray.job_submission import JobStatus, JobSubmissionClient

from twotower_core.errors import InputError, TwotowerError
from twotower_core.privacy import NO_TELEMETRY
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_training.ray.job import TUNING, TrainingJob
from twotower_training.ray.patience import patiently


def shared_storage(settings: Settings) -> Storage:
    """The storage, or an `InputError` if there is none for the cluster to share."""
    if not settings.storage_uri:
        raise InputError(
            "RAY_ADDRESS names a cluster, so set TWOTOWER_STORAGE_URI to a place that its nodes "
            "and this machine share, such as s3://bucket/twotower or a mounted folder."
        )
    return Storage(settings.storage_uri)


def cluster_job(name: str, spec: Spec, settings: Settings) -> TrainingJob:
    work = (shared_storage(settings) / name).url
    job = TrainingJob(data=f"{work}/data", work=work, workers=spec.training.workers)
    try:
        job.open()
    except Exception as error:  # Each kind of store has errors of its own, which may quote secrets.
        raise TwotowerError(
            f"Cannot write to TWOTOWER_STORAGE_URI ({type(error).__name__}). Check the address and "
            "the credentials. S3 needs twotower's `s3` extra."
        ) from None
    return job


@contextmanager
def submitted(
    address: str,
    name: str,
    module: Sequence[str],
    *,
    has_result: bool,
    upload: Callable[[], None],
) -> Iterator[Callable[[], bool]]:
    """Submit the job, or rejoin it. Yields a short wait that says whether the job is over.

    The job runs `python -m` with a module and its arguments, after a call to `upload`.
    An interrupt or a SIGTERM stops the job. After `kill -9` it runs on, for a retry to rejoin.
    """
    client = _connect(address)
    with _talking():
        known = {each.submission_id: each.status for each in client.list_jobs()}
    over = {JobStatus.FAILED, JobStatus.STOPPED}
    if not has_result:
        over.add(JobStatus.SUCCEEDED)
    attempts = (f"twotower-{name}-{attempt}" for attempt in count(1))
    submission = next(attempt for attempt in attempts if known.get(attempt) not in over)

    def finished() -> bool:
        time.sleep(1)
        status = patiently(lambda: client.get_job_status(submission), "The Ray cluster")
        if status in (JobStatus.FAILED, JobStatus.STOPPED):
            raise TwotowerError(
                f"The Ray job {status.lower()}. `ray job logs {submission}` shows why."
            )
        return status == JobStatus.SUCCEEDED

    if submission not in known:
        upload()
    with _sigterm_unwinds():
        try:
            if submission not in known:
                client.submit_job(
                    entrypoint=shlex.join(["python", "-m", *module]),
                    submission_id=submission,
                    runtime_env={"env_vars": NO_TELEMETRY | TUNING},
                )
            yield finished
        except BaseException as error:
            if not isinstance(error, Exception):
                client.stop_job(submission)
            raise


def _connect(address: str) -> JobSubmissionClient:
    if not address.startswith(("http://", "https://")):
        raise InputError(
            "RAY_ADDRESS should be the address of the cluster's Jobs API, such as http://head:8265."
        )
    with _talking():
        return JobSubmissionClient(address)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except OSError, RuntimeError:
        raise TwotowerError(
            "The Ray cluster at RAY_ADDRESS does not answer, or refuses us. Check the address, "
            "and RAY_AUTH_MODE and RAY_AUTH_TOKEN if it asks for a token."
        ) from None


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """Make SIGTERM raise, whoever was handling it. By default it ends a script on the spot."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def unwind(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
