"""HostBatchLoader with worker processes."""

import multiprocessing
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import psyolo
from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import HostBatchLoader
from tests.support.augmentation import GEOMETRY_ONLY, make_batch_loader, make_red_box_augmenter


def test_workers_from_later_epoch_yield_same_batches_as_main_process(synthetic_dataset):
    expected = list(make_batch_loader(synthetic_dataset).iterate_batches(0))
    actual = make_batch_loader(synthetic_dataset, worker_count=2).iterate_batches(1)
    assert [len(batch.images) for batch in expected] == [4, 4, 2] * 3
    for batch, expected_batch in zip(actual, expected[3:], strict=True):
        assert torch.equal(batch.images, expected_batch.images)
        torch.testing.assert_close(vars(batch.targets), vars(expected_batch.targets), rtol=0, atol=0)


def test_user_error_in_worker_is_raised_without_traceback_text(mutable_dataset):
    loader = make_batch_loader(mutable_dataset, worker_count=1)
    loader.augmenter.images.split.get_image_path(0).write_bytes(b"?")  # the cache is not populated
    with pytest.raises(psyolo.UserError, match=r"^\S+scene_0000\.jpg is not a readable image"):
        list(loader.iterate_batches(0))


def measure_worker_megabytes(split):
    augmenter = Augmenter(ImageCache(split, 64), AugmentConfig(**GEOMETRY_ONLY))
    existing_children = set(multiprocessing.active_children())
    with closing(HostBatchLoader(augmenter, 16, 0, 99, worker_count=2).iterate_batches(0)) as batches:
        assert sum(1 for _ in islice(batches, 16)) == 16
        worker = (set(multiprocessing.active_children()) - existing_children).pop()
        memory_report = Path(f"/proc/{worker.pid}/smaps_rollup").read_text()
    return int(memory_report.partition("Private_Dirty:")[2].split()[0]) / 1000


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers share the annotations")
def test_workers_do_not_copy_annotations(tmp_path):
    boxes = [(index % 50, index // 50, index % 50 + 1, index // 50 + 1) for index in range(2000)]
    split = make_red_box_augmenter(tmp_path, boxes).images.split
    small, large = (measure_worker_megabytes(split.select_images(np.zeros(n, np.int64))) for n in (16, 1000))
    assert large - small < 40  # a copy of two million boxes takes 130 MB
