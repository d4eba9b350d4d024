"""What each Ray Train worker runs: the ordinary loop, with checkpoints handed to Ray."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import ray.train

from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage
from twotower_training.ray.job import JobProgress, TrainingJob

SECONDS_BETWEEN_REPORTS = 0.5


def work(job: TrainingJob) -> None:
    from twotower_training.loop import train  # Only workers pay for importing torch.

    first = ray.train.get_context().get_world_rank() == 0

    def hand_over(folder: Path) -> None:
        checkpoint = ray.train.Checkpoint.from_directory(folder) if first else None
        ray.train.report({}, checkpoint)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        data = Path(job.data)
        if not data.is_dir():
            data = scratch / "data"
            job.download(job.data, data)
        latest = ray.train.get_checkpoint()
        try:
            train(
                data,
                scratch / "result",
                parts=Storage(job.parts) if job.parts else None,
                # A worker that was given no GPU still sees those of its node.
                device="cuda" if ray.get_gpu_ids() else "cpu",
                progress=_relay(job) if first else unwatched,
                resume_from=Path(stack.enter_context(latest.as_directory())) if latest else None,
                on_checkpoint=hand_over,
            )
        except TwotowerError as error:
            # Ray would retry an exception, and this one would come back every time.
            job.tell(JobProgress(error=str(error), bad_input=isinstance(error, InputError)))
            return
        if first:
            job.upload(scratch / "result", job.result)


def _relay(job: TrainingJob) -> Progress:
    due = 0.0

    def progress(done: float, total: float, note: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            with suppress(Exception):  # A progress bar is not worth a restart.
                job.tell(JobProgress(done=done, total=total, note=note))
            due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    return progress
