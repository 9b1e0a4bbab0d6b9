import copy

import numpy as np
import pytest
import torch

from psyolo.data.loader import make_batch
from psyolo.utils.distributed import DistributedContext
from tests.support.augmentation import make_batch_loader


def make_objects(count):
    return np.tile(np.float32([1, 2, 5, 9]), (count, 1)), np.arange(count)


def test_make_batch_concatenates_targets_and_marks_padding():
    objects = [make_objects(2), make_objects(0), (np.float32([[3, 4, 7, 8]]), np.array([6]))]
    targets = make_batch(np.zeros((3, 32, 32, 3), np.uint8), objects).targets
    assert targets.valid.nonzero().flatten().tolist() == [0, 1, 2]
    assert targets.boxes[:3].tolist() == [[1, 2, 5, 9], [1, 2, 5, 9], [3, 4, 7, 8]]
    assert (targets.labels[:3].tolist(), targets.image_indices[:3].tolist()) == ([0, 1, 6], [0, 0, 2])
    assert targets.boxes[3:].unique(dim=0).tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(("target_count", "expected"), [(0, 1024), (1024, 1024), (1025, 2048), (5000, 8192)])
def test_make_batch_pads_targets_to_power_of_two(target_count, expected):
    targets = make_batch(np.zeros((1, 32, 32, 3), np.uint8), [make_objects(target_count)]).targets
    assert {len(column) for column in vars(targets).values()} == {expected}
    assert targets.valid.sum() == target_count


def test_sample_depends_only_on_seed_epoch_and_index(synthetic_dataset):
    loader = make_batch_loader(synthetic_dataset)
    image = loader.load_batch(1, [3]).images[0]
    assert torch.equal(make_batch_loader(synthetic_dataset).load_batch(1, [7, 5, 3]).images[2], image)
    assert not torch.equal(loader.load_batch(2, [3]).images[0], image)
    loader.seed = 1
    assert not torch.equal(loader.load_batch(1, [3]).images[0], image)


def test_rank_loads_its_shard_of_each_batch(synthetic_dataset):
    loader = make_batch_loader(synthetic_dataset, batch_size=3)
    rank_loader = copy.copy(loader)
    rank_loader.distributed = DistributedContext(1, 2)
    shards = list(rank_loader.iterate_batches(2))
    assert (loader.batches_per_epoch, [len(shard.images) for shard in shards]) == (4, [1, 1, 1, 0])
    for shard, batch in zip(shards, loader.iterate_batches(2), strict=True):
        assert torch.equal(shard.images, batch.images[1::2])


@pytest.fixture(scope="module")
def batches_without_mosaic(synthetic_dataset):
    loader = make_batch_loader(synthetic_dataset, batch_size=10)
    orders = (np.random.default_rng([0, 0, epoch]).permutation(10).tolist() for epoch in range(3))
    return [loader.load_batch(epoch, order, mosaic=False) for epoch, order in enumerate(orders)]


@pytest.mark.parametrize(("close_mosaic", "expected"), [(0, []), (1, [2]), (3, [0, 1, 2]), (4, [])])
def test_close_mosaic_disables_mosaic_in_final_epochs(
    synthetic_dataset, batches_without_mosaic, close_mosaic, expected
):
    loader = make_batch_loader(synthetic_dataset, batch_size=10, close_mosaic=close_mosaic)
    pairs = enumerate(zip(loader.iterate_batches(0), batches_without_mosaic, strict=True))
    assert [epoch for epoch, (batch, plain) in pairs if torch.equal(batch.images, plain.images)] == expected
