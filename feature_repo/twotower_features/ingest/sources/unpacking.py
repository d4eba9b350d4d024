"""A file's bytes, unpacked as they are read. How it is packed is told by its first bytes."""

import bz2
import gzip
import io
import lzma
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from twotower_features.ingest.sources.complaints import store_errors
from twotower_features.ingest.sources.files import File
from twotower_features.ingest.sources.limits import check_inflation

_BUFFER = 1 << 16
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    b"\x04\x22\x4d\x18": lambda stream: pa.CompressedInputStream(stream, "lz4"),
    **dict.fromkeys([b"BZh%d1AY&SY" % level for level in range(1, 10)], bz2.open),
}


class _Counted(io.RawIOBase):
    """A stream of what a function reads, which knows how many bytes that has been."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self.count = read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


@dataclass(frozen=True)
class Content:
    stream: io.BufferedReader[Any]
    local_path: Path | None  # A file on this machine that has these very bytes.

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path to the bytes, for formats that are not read from start to end."""
        if self.local_path:
            yield self.local_path
            return
        with TemporaryDirectory(prefix="twotower-") as folder:
            with (copy := Path(folder, "table")).open("wb") as file:
                shutil.copyfileobj(self.stream, file, 1 << 22)
            yield copy


@contextmanager
def unpacked(file: File) -> Iterator[Content]:
    def fetch(size: int) -> bytes:
        with store_errors(file.name):
            data: bytes = stored.read(size)
        return data

    def unpack(size: int) -> bytes:
        data: bytes = inflated.read(size)
        check_inflation(packed.count, plain.count + len(data), file.name)
        return data

    with ExitStack() as stack:
        with store_errors(file.name):
            stored = stack.enter_context(file.system.open(file.path, "rb"))
        packed, plain = _Counted(fetch), _Counted(unpack)
        stream = io.BufferedReader(packed, _BUFFER)
        for start, decompress in _COMPRESSIONS.items():
            if stream.peek().startswith(start):
                inflated = stack.enter_context(decompress(stream))
                yield Content(io.BufferedReader(plain, _BUFFER), None)
                return
        yield Content(stream, file.local_path)
