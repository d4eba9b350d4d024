"""Searching a home for what is left of users. It imports little, for a process of its own."""

from pathlib import Path

import polars as pl


def search_for(users, home):
    """Fail if any file holds one of the ids, as bytes, inside Parquet or cut into words."""
    for file in filter(Path.is_file, home.rglob("*")):
        content = file.read_bytes()
        if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
            content += repr(pl.read_parquet(file, glob=False).rows()).encode()
        for user in users:
            assert user.encode() not in content, file
            assert f"'{user.rpartition('-')[2]}'".encode() not in content, file
