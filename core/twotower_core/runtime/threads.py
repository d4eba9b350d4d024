"""Keeping numerical libraries on one thread.

The model's work is many small products. More threads make it no faster, and when another process
wants a core their spinning makes it several times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit PyTorch and numpy to one thread, in a block or a decorated function."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
