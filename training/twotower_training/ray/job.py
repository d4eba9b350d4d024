"""One training job, and the files through which its caller, driver and workers talk."""

import posixpath
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from pydantic import BaseModel, ValidationError

from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.storage import make_folder
from twotower_core.spec.learning import Device

DRIVER = "twotower_training.ray.driver"

# A worker's checkpoint waits for the controller's next look, which by default is 2 s away.
TUNING = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}


class JobProgress(BaseModel, frozen=True):
    """How far a job has got, or why it cannot go on."""

    done: float = 0
    total: float = 1
    note: str = "waiting for Ray's workers"
    error: str | None = None
    bad_input: bool = False

    def raise_if_failed(self) -> None:
        if self.error:
            raise (InputError if self.bad_input else TwotowerError)(self.error)


class TrainingJob(BaseModel, frozen=True):
    """Where a job reads and writes: folders or object-store URLs that every node can reach."""

    data: str
    parts: str | None = None  # Where the sessions are, if not among the data.
    work: str
    workers: int
    device: Device = "cpu"

    @property
    def storage(self) -> AbstractFileSystem:
        return url_to_fs(self.work, use_listings_cache=False)[0]

    @property
    def result(self) -> str:
        return f"{self.work}/result"

    def open(self) -> None:
        """Make the job's folder, and forget how any earlier attempt ended."""
        make_folder(self.storage, self.work)
        self.tell(JobProgress())

    def tell(self, status: JobProgress) -> None:
        self.storage.pipe_file(f"{self.work}/status.json", status.model_dump_json().encode())

    def status(self) -> JobProgress | None:
        """The job's latest progress, or None if it has written none yet."""
        try:
            return JobProgress.model_validate_json(
                self.storage.cat_file(f"{self.work}/status.json")
            )
        except FileNotFoundError, ValidationError:
            return None

    def upload(self, folder: Path, url: str) -> None:
        """Copy a folder's files. They are listed, since a recursive `put` makes folders."""
        files = [path for path in folder.rglob("*") if path.is_file()]
        targets = [f"{url}/{file.relative_to(folder)}" for file in files]
        for parent in {posixpath.dirname(target) for target in targets}:
            make_folder(self.storage, parent)
        self.storage.put(list(map(str, files)), targets)

    def download(self, url: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.storage.get(f"{url}/", f"{folder}/", recursive=True)
