"""The sizes past which an input is refused. Each is far above what a real export has."""

from twotower_core.errors import InputError

MOST_COLUMNS = 20_000
LONGEST_CELL = 1_000_000  # Bytes, in a column that is read.
LONGEST_LINE = 16_000_000  # Characters.
LONGEST_DOCUMENT = 500_000_000  # Characters of a JSON file that is not JSON Lines.
MOST_INFLATION = 250  # Unpacked size to packed size.
_ALWAYS_UNPACKED = 32_000_000  # Bytes.


def check_columns(count: int, name: str) -> None:
    if count > MOST_COLUMNS:
        raise InputError(f"{name} has {count:,} columns, over the limit of {MOST_COLUMNS:,}.")


def check_inflation(packed: int, unpacked: int, name: str) -> None:
    if unpacked > max(_ALWAYS_UNPACKED, MOST_INFLATION * packed):
        raise InputError(
            f"{name} unpacks to over {MOST_INFLATION} times its size, which is the limit. "
            "If it is a real export, unpack it first."
        )
