"""Train on Ray Train: on a Ray of our own, or on the cluster that the settings name."""

import hashlib
from functools import partial
from pathlib import Path

from twotower_core.release_manifest import sha256_of
from twotower_core.runtime.files import atomic, remove
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage, remove_folder
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_training.device import local_device, wanted_device
from twotower_training.ray.embedded import embedded_ray
from twotower_training.ray.job import DRIVER, JobProgress, TrainingJob
from twotower_training.ray.patience import patiently


def train_on_ray(
    folder: Path,
    out: Path,
    spec: Spec,
    settings: Settings,
    *,
    run_id: str,
    parts: Storage | None = None,
    progress: Progress = unwatched,
) -> None:
    """Do what `loop.train` does, on `training.workers` Ray workers.

    Called again with the same run and arrays, it resumes from the last checkpoint, or rejoins the
    job if a cluster is still running it.
    """
    name = f"{spec.name}-{fingerprint(folder, run_id)}"
    if settings.ray_address:
        from twotower_training.ray.cluster import cluster_job, submitted

        job = cluster_job(name, spec, settings)
        job = job.model_copy(update={"parts": parts and parts.url, "device": wanted_device(folder)})
        running = submitted(
            settings.ray_address,
            name,
            [DRIVER, job.model_dump_json()],
            has_result=job.storage.exists(job.result),
            upload=partial(job.upload, folder, job.data),
        )
    else:
        work, workers = out.absolute().with_name(f"ray-{name}"), spec.training.workers
        job = TrainingJob(
            data=str(folder.absolute()),
            work=str(work),
            workers=workers,
            device=local_device(folder, workers),
        )
        job.open()
        log = settings.folder("logs") / f"ray-{spec.name}.log"
        running = embedded_ray([DRIVER, job.model_dump_json()], log)

    status = JobProgress()
    poll = partial(patiently, job.status, "The training job's storage")
    with running as finished:
        while not finished():
            status = poll() or status
            progress(status.done, status.total, status.note)
    (poll() or status).raise_if_failed()

    remove(out)
    with atomic(out) as draft:
        job.download(job.result, draft)
    remove_folder(job.storage, job.work)


def fingerprint(folder: Path, run_id: str) -> str:
    """A digest of a run and its arrays, for a name: Ray resumes any run of the same name."""
    digest = hashlib.sha256(run_id.encode())
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(sha256_of(path).encode())
    return digest.hexdigest()[:16]
