"""What becomes of a sound row, given its user's other rows, the catalogue and the retractions."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.spec.signature import Signature
from twotower_features.ingest.tables.items_and_users import ItemTable
from twotower_features.ingest.values.codes import Coded, stable_hash
from twotower_features.ingest.values.ordering import stable_order
from twotower_features.journal.entries import matches
from twotower_features.time_precision import Precision


class State(IntEnum):
    USED = 0
    DELISTED = 1  # Its item is not in the catalogue.
    LEFT_OUT = 2  # Its item is left out by `items.where`.
    RETRACTED = 3
    NO_WEIGHT = 4  # Its kind has none.
    DUPLICATE = 5  # Another row says the same.
    REPLACED = 6  # A later profile of the user says otherwise.
    GONE = 7  # It is no row, but marks a user who has had some and has none.


SOUND = (State.USED, State.DELISTED, State.LEFT_OUT)  # What the export has, whatever the catalogue.

# The columns that a stored row has beside `user` and its values.
STORED: dict[str, pl.DataType] = {
    "origin": pl.UInt32(),  # Its file's number.
    "row": pl.UInt32(),
    "state": pl.UInt8(),
    "draw": pl.UInt32(),  # A hash of the user, by which samples are drawn.
    "commit": pl.Int64(),  # The last that changed any of the user's rows.
}


def in_state(*states: State) -> pl.Expr:
    state = pl.col("state")
    return state == int(states[0]) if len(states) == 1 else state.is_in(list(map(int, states)))


def drawn(share: float) -> pl.Expr:
    """Whether a row's user is among a random share of all. A larger share has a smaller one's."""
    return pl.col("draw") <= int(share * (2**32 - 1))


@dataclass(frozen=True)
class EventRules:
    signature: Signature
    catalogue: ItemTable | None
    retractions: pl.DataFrame
    precision: Precision

    def __call__(self, rows: pl.DataFrame, file_order: Ints) -> pl.DataFrame:
        """Some users' rows in order of `EVENT_KEY`, with states. Of like rows the first counts."""
        user, item, kind = (_coded(rows[name]) for name in ("user", "item", "kind"))
        codes = (
            user.codes,
            rows["time"].to_physical(),
            item.codes,
            kind.codes.fill_null(len(kind.values)),
        )
        keys = [each.to_numpy() for each in codes]
        order, _ = stable_order([*keys, file_order, rows["row"].to_numpy()])
        rows, keys = rows[order], [key[order] for key in keys]

        of_item = np.full(len(item.values), State.USED, np.uint8)
        if self.catalogue:
            of_item[:] = State.DELISTED
            of_item[item.values.is_in(self.catalogue.left_out.implode()).to_numpy()] = (
                State.LEFT_OUT
            )
            of_item[item.values.is_in(self.catalogue.items["id"].implode()).to_numpy()] = State.USED
        state = of_item[keys[2]]
        retracted = matches(self.retractions, rows, self.signature, self.precision)["row"]
        state[retracted.to_numpy()] = State.RETRACTED
        state[1:][np.logical_and.reduce([key[1:] == key[:-1] for key in keys])] = State.DUPLICATE
        state[keys[3] == len(kind.values)] = State.NO_WEIGHT
        return rows.with_columns(state=state, draw=_draws(user.values)[keys[0]])


def profile_rules(rows: pl.DataFrame, file_order: Ints) -> pl.DataFrame:
    """Some users' profiles in order, each with its state. A user's last counts, as the newest."""
    user = _coded(rows["user"])
    codes = user.codes.to_numpy()
    order, _ = stable_order([codes, file_order, rows["row"].to_numpy()])
    rows, state = rows[order], np.full(len(order), State.USED, np.uint8)
    if len(user.values) < len(rows):
        state[~rows["user"].is_last_distinct().to_numpy()] = State.REPLACED
        state[~rows.drop(STORED).to_struct().is_last_distinct().to_numpy()] = State.DUPLICATE
    return rows.with_columns(state=state, draw=_draws(user.values)[codes[order]])


def _coded(column: pl.Series) -> Coded:
    return Coded.of(column, lambda values: values)


def _draws(users: pl.Series) -> np.ndarray:
    return np.asarray(stable_hash(users).to_numpy() >> np.uint64(32), np.uint32)
