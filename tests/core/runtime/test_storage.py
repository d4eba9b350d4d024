import signal

import pytest

from tests.s3 import bucket  # noqa: F401
from twotower_core.runtime import storage as module
from twotower_core.runtime.storage import Storage, StorageError


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    is_local = request.param == "folder"
    return Storage(str(tmp_path) if is_local else request.getfixturevalue("bucket").url) / "ours"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/inner").mkdir(parents=True)
    (tmp_path / "source/top").write_text("1")
    (tmp_path / "source/inner/[deep]").write_text("2")
    return tmp_path / "source"


def test_files_are_found_by_name_and_by_level(storage):
    assert (storage.children(), storage.names(), storage.read_if_exists("a")) == ([], [], None)
    for name in ("b/c/d", "a", "b/e"):
        storage.write(name, name.encode())
    assert (storage.children(), (storage / "b").children()) == (["a", "b"], ["c", "e"])
    assert [storage.exists(name) for name in ("a", "b", "b/c/d", "c")] == [True, True, True, False]
    assert storage.read_if_exists("b/e") == b"b/e"
    (storage / "b").clear()
    assert storage.names() == ["a"]


def test_the_first_folder_that_is_put_stays(storage, source, tmp_path):
    assert not storage.has_folder()
    storage.put_folder(source)
    (source / "top").write_text("changed")
    storage.put_folder(source)
    copy = storage.local_copy(tmp_path / "cache")
    assert storage.has_folder()
    assert copy == (storage.path or tmp_path / "cache")
    assert {f.name: f.read_text() for f in copy.rglob("*") if f.is_file()} == {
        "top": "1",
        "[deep]": "2",
    }


@pytest.mark.slow
def test_a_copy_is_whole_or_absent_and_is_made_once(bucket, source, tmp_path):  # noqa: F811
    storage, cache = Storage(bucket.url) / "ours", tmp_path / "cache"
    storage.put_folder(source)
    storage.remove(["top"])
    with pytest.raises(StorageError):
        storage.local_copy(cache)
    assert not cache.exists()
    storage.write("top", b"1")
    storage.local_copy(cache)
    storage.clear()
    assert not storage.has_folder()
    assert (storage.local_copy(cache) / "top").read_text() == "1"


@pytest.mark.slow
def test_a_stalled_bucket_gives_an_error(bucket, monkeypatch):  # noqa: F811
    monkeypatch.setattr(module, "_SILENCE_S", 0.1)
    monkeypatch.setattr(module, "_SLOWEST_BYTES_A_SECOND", 1e9)
    monkeypatch.setitem(module._S3_OPTIONS["config_kwargs"], "read_timeout", 0.1)
    storage = Storage(bucket.url)
    bucket.server.send_signal(signal.SIGSTOP)
    for use in (lambda: storage.read_if_exists("a"), lambda: storage.write("a", bytes(2**25))):
        with pytest.raises(StorageError, match="Timeout"):
            use()
