"""Training the models of several trials, side by side on Ray."""

import uuid
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from twotower_core.runtime.executor import Executor, in_process
from twotower_core.runtime.progress import Progress
from twotower_core.runtime.storage import Storage
from twotower_features.store.market import StoredMarket
from twotower_features.store.store import EventStore
from twotower_training import loop
from twotower_training.examples.dataset import PARTS
from twotower_training.examples.preparation import prepare
from twotower_training.loop import TrainedModel
from twotower_training.ray.tasks import RayExecutor
from twotower_training.trainer import DivergedError

_EXAMPLES, _MODEL = "examples", "model"


def train_each(
    markets: Sequence[StoredMarket], split: int, store: EventStore, local: bool, progress: Progress
) -> Generator[TrainedModel | str]:
    """A model under each market's spec, or else why its training failed."""
    executor = in_process if local else _ray(store)
    shared = store.scratch(f"trials-{uuid.uuid4().hex}")
    folders = [shared / str(number) for number in range(len(markets))]

    def prepared() -> Iterator[tuple[Storage]]:
        for done, (market, folder) in enumerate(zip(markets, folders, strict=True)):
            with TemporaryDirectory(prefix="twotower-") as scratch:
                # A copy, so that each trial does not hold on to the sample that it has read.
                prepare(replace(market), split, Path(scratch, _EXAMPLES), parts=folder / PARTS)
                (folder / _EXAMPLES).put_folder(Path(scratch, _EXAMPLES))
            progress(done if local else 0, len(markets), f"training {len(markets)} model(s)")
            yield (folder,)

    try:
        for folder, error in zip(folders, executor(_train, prepared()), strict=True):
            with TemporaryDirectory(prefix="twotower-") as scratch:
                copy = Path(scratch, _MODEL)
                yield error or TrainedModel.load((folder / _MODEL).local_copy(copy))
            folder.clear()
    finally:
        shared.clear()


def _ray(store: EventStore) -> Executor:
    settings = store.settings
    if not settings.ray_address:
        log = settings.folder("logs") / f"ray-{store.spec.name}-trials.log"
        return RayExecutor(log, store.scratch, fewest_calls=2)
    from twotower_training.ray.cluster import shared_storage

    shared_storage(settings)
    return RayExecutor(settings.ray_address, store.scratch, fewest_calls=1)


def _train(folder: Storage) -> str | None:
    """Leave a model beside a folder's examples, or say why not."""
    with TemporaryDirectory(prefix="twotower-") as scratch:
        examples = (folder / _EXAMPLES).local_copy(Path(scratch, _EXAMPLES))
        try:
            loop.train(examples, Path(scratch, _MODEL), parts=folder / PARTS)
        except DivergedError as error:
            return str(error)
        (folder / _MODEL).put_folder(Path(scratch, _MODEL))
    return None
