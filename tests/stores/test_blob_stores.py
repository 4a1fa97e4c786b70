"""What the aggregator expects of any blob store."""

import os
import time

import pytest

from emberfl_aggregator.store.blobs import read
from emberfl_aggregator.store.stores import Stores, StoreUrls
from emberfl_shared.errors import EmberError


@pytest.fixture(params=["folder", "bucket"])
def blobs(request, tmp_path):
    url = request.getfixturevalue("shared_stores")["store"] if request.param == "bucket" else None
    stores = Stores(StoreUrls(tmp_path, store=url))
    yield stores.blobs
    stores.database.close()


@pytest.mark.parametrize("size", [1, 1 << 20, (1 << 20) + 1, 9 << 20])
def test_a_blob_reads_back_from_any_offset(blobs, size):
    content = os.urandom(size)
    blobs.put("a/whole", content)
    blobs.put(
        "a/pieces", (memoryview(content)[at : at + 700_001] for at in range(0, size, 700_001))
    )
    blobs.put("a/copy", blobs.stream("a/whole"))
    for key in ("a/whole", "a/pieces", "a/copy"):
        assert (blobs.size(key), read(blobs, key) == content) == (size, True)
        assert b"".join(blobs.stream(key, size // 2)) == content[size // 2 :]


def test_listing_and_deleting(blobs):
    for key in ("up/a/1", "up/a/2", "up/ab/1", "up/c"):
        blobs.put(key, b"x")
    assert sorted(blobs.children("up")) == ["a", "ab", "c"]
    assert blobs.children("up")["c"] == pytest.approx(time.time(), abs=3600)
    blobs.delete_below("up/a")
    for _ in range(2):
        blobs.delete("up/c")
    assert [list(blobs.children(prefix)) for prefix in ("up/a", "up/ab", "none")] == [[], ["1"], []]
    assert blobs.size("up/c") is None
    with pytest.raises(FileNotFoundError):
        read(blobs, "up/c")


def test_a_write_that_fails_half_way_leaves_the_old_blob(blobs):
    def failing():
        yield b"new"
        raise EmberError("no more")

    blobs.put("key", b"old")
    with pytest.raises(EmberError, match="no more"):
        blobs.put("key", failing())
    assert read(blobs, "key") == b"old"


def test_another_fleets_store_is_refused(tmp_path):
    Stores(StoreUrls(tmp_path / "one", store=str(tmp_path / "blobs"))).claim()
    with pytest.raises(EmberError, match="belongs to another fleet"):
        Stores(StoreUrls(tmp_path / "two", store=str(tmp_path / "blobs"))).claim()
    with pytest.raises(EmberError, match="belongs to another fleet"):
        Stores(StoreUrls(tmp_path / "two", checkpoint_stores=[str(tmp_path / "blobs")])).claim()


def test_a_replica_with_a_store_of_its_own_is_refused(tmp_path, shared_stores):
    Stores(StoreUrls(tmp_path / "one", **shared_stores)).claim()
    with pytest.raises(EmberError, match="every replica needs the same --store"):
        Stores(StoreUrls(tmp_path / "two", shared_stores["database"])).claim()


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ({"database": "mysql://host/db"}, "--database takes postgresql://"),
        ({"database": "postgresql://me:hunter2@127.0.0.1:1/db"}, r"me:\*\*\*@.*refused"),
        ({"store": "ftp://host/x"}, "a store is a folder or s3://"),
        ({"store": "s3://key:hunter2@bucket"}, "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_wrong_address_is_explained_without_its_password(tmp_path, urls, cause):
    with pytest.raises(EmberError, match=cause) as refusal:
        Stores(StoreUrls(tmp_path, **urls))
    assert "hunter2" not in str(refusal.value)
