"""The file of a user's own recommendations, which `twotower evaluate` scores beside ours."""

from pathlib import Path

import numpy as np
import polars as pl

from twotower_core.data.catalogue import NOT_LISTED
from twotower_core.data.market import Market
from twotower_core.errors import InputError
from twotower_features.ingest.loader import read_table

_ALWAYS = np.iinfo(np.int64).min


def read_feeds(market: Market, path: Path) -> tuple[pl.DataFrame, int]:
    """`user`, `time` and catalogue `row`, best first; and how many rows were set aside.

    The order is by ascending `rank`, or else by descending `score`, or else that of the file.
    """
    spec = market.spec
    names = {
        "user": (spec.events.user, "user_id"),
        "item": (spec.events.item, "item_id"),
        "time": (spec.events.time, "time"),
    }
    wanted = [*(name for pair in names.values() for name in pair), "rank", "score"]
    table = read_table(
        path, [], list(dict.fromkeys(wanted)), zone=spec.timezone, user=spec.events.user
    )
    user, item, time = (next((n for n in pair if n in table), None) for pair in names.values())
    if user is None or item is None:
        lacking = "user" if user is None else "item"
        choices = " or ".join(f"`{name}`" for name in dict.fromkeys(names[lacking]))
        raise InputError(
            f"{path} needs a column of {lacking} ids, named {choices}. "
            f"It has {', '.join(f'`{name}`' for name in table.header)}."
        )

    listed = pl.DataFrame({"user": table.ids(user), "row": market.catalogue.rows(table.ids(item))})
    known = listed["row"] != NOT_LISTED
    if not known.any():
        raise InputError(
            f"{table.cite(~known, item)}, and like every item there it is not in the catalogue, "
            f"whose ids look like `{market.catalogue.ids[0]}`."
        )
    listed = listed.with_columns(
        time=table.times(time).dt.epoch("us") if time else pl.lit(_ALWAYS, pl.Int64)
    )
    if "rank" in table or "score" in table:
        order = table.numbers("rank") if "rank" in table else -table.numbers("score")
        listed = listed.sort(pl.lit(order), nulls_last=True, maintain_order=True)
    usable = listed.drop_nulls().filter(pl.col("row") != NOT_LISTED)
    return usable, listed.height - usable.height
