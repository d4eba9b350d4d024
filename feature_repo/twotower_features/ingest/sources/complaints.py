"""Libraries' errors while reading, as errors that say whether trying again could help."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import fastexcel
import polars as pl
import pyarrow as pa

from twotower_core.errors import InputError, TwotowerError

_NOT_OURS_TO_READ = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_DAMAGE = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    pa.ArrowException,
    fastexcel.FastExcelError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def without_cells(error: BaseException | str) -> str:
    """A library's complaint about some data, up to where it may begin to quote them."""
    return re.split(r"""[\n`"{\[(]|(?<!\w)'""", str(error))[0].rstrip(" :")


@contextmanager
def store_errors(name: str) -> Iterator[None]:
    """Around a call to a disk or an object store. A fault that may pass is no `InputError`."""
    try:
        yield
    except TwotowerError:
        raise
    except ImportError as error:
        raise InputError(f"Cannot read {name}: {error}. S3 needs the `s3` extra.") from None
    except (*_NOT_OURS_TO_READ, ValueError) as error:
        raise InputError(f"Cannot read {name}: {error}") from None
    except Exception as error:  # Each store's client has exceptions of its own.
        raise TwotowerError(f"Cannot read {name} for now: {error}") from None


@contextmanager
def format_errors(name: str) -> Iterator[None]:
    """Around unpacking and parsing a file."""
    try:
        yield
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # The disk's, and not the file's.
            raise TwotowerError(f"Cannot read {name} for now: {error}") from None
        raise InputError(f"{name} is damaged or is not a table: {without_cells(error)}") from None
