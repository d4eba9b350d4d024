"""Calls of a function as Ray tasks, in a job that runs this module on a folder.

The Jobs API carries no data, so the function, its calls and their results go through that folder.
"""

import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from twotower_core.errors import InputError
from twotower_core.runtime.executor import in_process
from twotower_core.runtime.storage import Storage
from twotower_training.ray.embedded import embedded_ray, start_ray

_MODULE, _FUNCTION = "twotower_training.ray.tasks", "function"
_RETRIES = 5


@dataclass(frozen=True)
class RayExecutor:
    """An `Executor`. Ray places the tasks, and repeats those that fail or lose their node."""

    ray: str | Path  # A cluster's address, or else where a Ray of our own keeps its log.
    scratch: Callable[[str], Storage]  # Gives a folder that Ray's nodes share, by name.
    fewest_calls: int = 4  # Fewer are made here. Shards take less time than a job takes to start.

    def __call__[Result](
        self, function: Callable[..., Result], calls: Iterable[tuple[object, ...]]
    ) -> Iterator[Result]:
        calls = iter(calls)
        first = list(islice(calls, self.fewest_calls))
        if len(first) < self.fewest_calls:
            yield from in_process(function, first)
            return
        name = f"shards-{uuid.uuid4().hex}"
        folder, count = self.scratch(name), 0

        def upload() -> None:
            nonlocal count
            folder.write(_FUNCTION, pickle.dumps(function), durable=False)
            for count, call in enumerate(chain(first, calls), 1):
                folder.write(f"{count}.call", pickle.dumps(call), durable=False)

        try:
            with self._job(name, [_MODULE, folder.url], upload) as finished:
                while not finished():
                    pass
            for number in range(1, count + 1):
                result = pickle.loads(folder.read(f"{number}.result"))
                if isinstance(result, InputError):
                    raise result
                yield result
        finally:
            folder.clear()

    def _job(
        self, name: str, module: Sequence[str], upload: Callable[[], None]
    ) -> AbstractContextManager[Callable[[], bool]]:
        if isinstance(self.ray, Path):
            upload()
            return embedded_ray(module, self.ray)
        from twotower_training.ray.cluster import submitted

        return submitted(self.ray, name, module, has_result=False, upload=upload)


def _call(folder: Storage, call: str, function: bytes) -> None:
    arguments = pickle.loads(folder.read(call))
    try:
        result = pickle.loads(function)(*arguments)
    except InputError as error:  # It would come back at every retry.
        result = error
    folder.write(call.replace(".call", ".result"), pickle.dumps(result), durable=False)


def _run_job(folder: Storage, scratch: str | None = None) -> None:
    import ray

    if scratch:
        start_ray(scratch, os.process_cpu_count() or 1)
    else:
        ray.init()
    function = ray.put(folder.read(_FUNCTION))
    task = ray.remote(_call).options(
        num_cpus=1, max_retries=_RETRIES, retry_exceptions=True, scheduling_strategy="SPREAD"
    )
    calls = (name for name in folder.names() if name.endswith(".call"))
    ray.get([task.remote(folder, call, function) for call in calls])


if __name__ == "__main__":
    _run_job(Storage(sys.argv[1]), *sys.argv[2:])
