from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tests.conftest import END
from twotower_core.errors import TwotowerError
from twotower_core.release import Release
from twotower_core.settings import Settings
from twotower_serving.index import pruning
from twotower_serving.index.building import build_index
from twotower_serving.index.catalogue_files import read_catalogue, write_catalogue
from twotower_serving.index.folders import snapshot_for
from twotower_serving.index.index import open_index
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.pruning import prune_indexes
from twotower_serving.index.snapshots import (
    Snapshot,
    current_as_of,
    current_name,
    make_current,
    take_snapshot,
)


@pytest.fixture
def home(tmp_path):
    return Settings(home=tmp_path)


def rows_in_milvus(index):
    with Milvus.connect(index.settings) as milvus:
        return milvus.count(index.name) if milvus.has(index.name) else 0


def snapshots(market, home, count):
    return [take_snapshot(market, home, END + timedelta(days=day)) for day in range(count)]


def test_a_snapshot_reads_back_as_it_was_taken(market, home):
    taken = take_snapshot(market, home, END)
    opened = Snapshot.open(market.spec, home, taken.name, market.spec.signature)
    assert take_snapshot(market, home, END).name == taken.name
    assert opened.as_of == END
    assert opened.catalogue.items.equals(market.catalogue.items)
    np.testing.assert_array_equal(opened.popularity.columns, taken.popularity.columns)


def test_the_current_snapshot_never_moves_back(market, home):
    old, new = snapshots(market, home, 2)
    assert current_name(market.spec, home) is None
    make_current(market.spec, home, new.name)
    make_current(market.spec, home, old.name)
    assert current_name(market.spec, home) == new.name


def test_a_snapshot_taken_by_a_fast_clock_is_replaced_by_the_next_but_not_by_a_backfill(
    market, home
):
    now = datetime.now(UTC)
    for as_of in (now + timedelta(days=30), now):
        make_current(market.spec, home, take_snapshot(market, home, as_of).name)
    make_current(market.spec, home, take_snapshot(market, home, END, backfill=True).name)
    assert current_as_of(market.spec, home) == now


def test_a_catalogue_of_version_0_1_is_read_with_normalized_values(market, tmp_path):
    write_catalogue(market, tmp_path)
    (tmp_path / "normalized").unlink()
    ids = ["2.0", "3", "3.0", *market.catalogue.ids[3:]]
    items = market.catalogue.items.with_columns(
        pl.Series("id", ids), pl.lit("4.0").alias("item.city")
    )
    items.write_parquet(tmp_path / "items.parquet")
    read = read_catalogue(tmp_path)[0].items
    assert read["id"].to_list() == ["2", *ids[1:]]
    assert set(read["item.city"]) == {"4"}


def test_a_damaged_snapshot_says_what_to_do(market, home):
    name = take_snapshot(market, home, END).name
    next(home.home.rglob("items.parquet")).write_bytes(b"PAR1")
    with pytest.raises(TwotowerError, match="twotower refresh"):
        Snapshot.open(market.spec, home, name, market.spec.signature)


@pytest.mark.slow
def test_only_a_complete_index_is_served_and_damaged_vectors_are_remade(market, release, home):
    spec, (old, new) = market.spec, snapshots(market, home, 2)

    def interrupt(done, total, note):
        raise InterruptedError

    with lite.connect(home):
        make_current(spec, home, old.name)
        with pytest.raises(InterruptedError):
            build_index(spec, home, "1", release, new, progress=interrupt)
        assert snapshot_for(spec, home, "1", spec.signature) == old.name

        built = build_index(spec, home, "1", release, new)
        assert rows_in_milvus(built) == len(market.catalogue)
    assert (
        snapshot_for(spec, home, "1", spec.signature),
        snapshot_for(spec, home, "10", spec.signature),
    ) == (new.name, old.name)

    vectors = built.items.vectors.copy()
    file = built.folder / "vectors" / "vectors.npy"
    file.unlink()
    file.write_bytes(b"")
    np.testing.assert_array_equal(open_index(spec, home, "1", release).items.vectors, vectors)


@pytest.mark.slow
def test_pruning_spares_kept_versions_and_indexes_in_use(market, release, home):
    spec, (first, second, third) = market.spec, snapshots(market, home, 3)
    with lite.connect(home):
        wanted = [("1", first), ("2", second), ("3", second), ("3", third)]
        indexes = [build_index(spec, home, version, release, of) for version, of in wanted]
        make_current(spec, home, third.name)
        with indexes[1].hold():
            prune_indexes(spec, home, {"3"})
        assert [rows_in_milvus(index) > 0 for index in indexes] == [False, True, False, True]
    assert [index.folder.exists() for index in indexes] == [False, True, False, True]
    left = {path.parents[1].name for path in home.home.rglob("items.parquet")}
    assert left == {second.name, third.name}


@pytest.mark.slow
def test_with_a_storage_an_index_outlives_its_home_and_is_dropped_only_after_a_grace(
    market, release, tmp_path, monkeypatch
):
    home = Settings(home=tmp_path / "pipeline", storage_uri=str(tmp_path / "storage"))
    spec, (old, new) = market.spec, snapshots(market, home, 2)
    with lite.connect(home):
        first, second = (build_index(spec, home, "1", release, each) for each in (old, new))
        other = build_index(spec, home, "2", release, new)
        make_current(spec, home, new.name)

        with monkeypatch.context() as replica:
            replica.delattr(Release, "embed_items")
            opened = open_index(
                spec, home.model_copy(update={"home": tmp_path / "new"}), "1", release
            )
        assert opened.name == second.name and opened.layout()
        np.testing.assert_array_equal(opened.items.vectors, second.items.vectors)

        for _ in range(2):
            prune_indexes(spec, home, {"1"})
        assert rows_in_milvus(first) and rows_in_milvus(other)
        assert [each.folder.exists() for each in (first, second, other)] == [False, True, False]

        monkeypatch.setattr(pruning, "GRACE_SECONDS", 0)
        prune_indexes(spec, home, {"1", "2"})
        assert [rows_in_milvus(each) > 0 for each in (first, second, other)] == [False, True, True]
        prune_indexes(spec, home, {"1"})  # Being kept again has given it a new grace.
        assert rows_in_milvus(other)
    assert {path.parents[1].name for path in tmp_path.rglob("items.parquet")} == {new.name}
