import os

import numpy as np
import pytest
from PIL import Image

from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.data.image_io import read_image, resize_longest_side
from tests.support.dataset_writers import SPLITS, write_yolo_dataset


@pytest.fixture
def cache(mutable_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return ImageCache(read_split(mutable_dataset, "train"), 64)


def list_entries(cache):
    return set(cache.directory.iterdir())


def test_populated_cache_is_reused_without_decoding_or_writing_to_dataset(
    cache, mutable_dataset, monkeypatch
):
    dataset_paths, expected = sorted(mutable_dataset.rglob("*")), [cache[index] for index in range(10)]
    cache.populate_cache()
    monkeypatch.delattr("psyolo.data.image_cache.decode_image")
    reopened = ImageCache(read_split(mutable_dataset, "train"), 64)
    reopened.populate_cache()
    assert all(np.array_equal(reopened[index], expected[index]) for index in range(10))
    assert sorted(mutable_dataset.rglob("*")) == dataset_paths


def test_image_edit_with_equal_size_and_mtime_invalidates_entry(cache):
    path = cache.split.get_image_path(0)
    path.write_bytes(path.read_bytes().ljust(200_000, b"\0"))
    cache.populate_cache()
    stat = path.stat()
    path.write_bytes(cache.split.get_image_path(1).read_bytes().ljust(200_000, b"\0"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    reopened = ImageCache(cache.split, 64)
    assert np.array_equal(reopened[0], reopened[1])


def test_read_rows_equals_slice_of_image_before_and_after_caching(cache):
    expected = cache[3][7:20]
    assert np.array_equal(cache.read_rows(3, 7, 20), expected)
    cache.populate_cache()
    assert np.array_equal(cache.read_rows(3, 7, 20), expected)


def test_cache_at_size_limit_evicts_oldest_entries(cache, mutable_dataset, monkeypatch):
    entry_bytes = 64 * 48 * 3
    monkeypatch.setenv("PSYOLO_CACHE_GB", str(6.5 * entry_bytes / 1e9))
    expected = [cache[index] for index in range(10)]
    cache.populate_cache()
    train_entries = list_entries(cache)
    assert len(train_entries) == 6
    ImageCache(read_split(mutable_dataset, "val"), 64).populate_cache()
    assert len(list_entries(cache)) == 6 and len(train_entries & list_entries(cache)) == 2
    assert all(np.array_equal(cache[index], expected[index]) for index in range(10))


def test_truncated_entry_is_ignored_and_rewritten(cache):
    expected = cache[0]
    cache.populate_cache()
    for path in list_entries(cache):
        path.write_bytes(b"123")
    assert np.array_equal(cache[0], expected)
    cache.populate_cache()
    assert {path.stat().st_size for path in list_entries(cache)} == {expected.size}


def test_entry_is_not_reused_for_another_intensity_range(tmp_path):
    write_yolo_dataset(tmp_path, {"val": SPLITS["val"][:1]})
    Image.fromarray(np.full((48, 64), 8000, np.uint16)).save(tmp_path / "images/val/val_0.jpg", "PNG")
    ImageCache(read_split(tmp_path, "val"), 64, (7000, 9000)).populate_cache()
    assert ImageCache(read_split(tmp_path, "val"), 64, (7000, 12100))[0].max() == 50


def test_upscaled_image_is_stored_at_source_size_and_not_decoded_again(cache, monkeypatch):
    upscaling_cache, source = ImageCache(cache.split, 700), read_image(cache.split.get_image_path(0))
    expected = resize_longest_side(source, 700)
    assert np.array_equal(upscaling_cache[0], expected)
    upscaling_cache.populate_cache()
    monkeypatch.delattr("psyolo.data.image_cache.decode_image")
    assert {path.stat().st_size for path in list_entries(upscaling_cache)} == {source.size}
    assert np.array_equal(upscaling_cache[0], expected)
    assert np.array_equal(upscaling_cache.read_rows(0, 500, 900), expected[500:])
