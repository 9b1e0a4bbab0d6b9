"""The device loader against the host loader, on CPU tensors. tests/cuda repeats the comparison on a GPU."""

import albumentations
import pytest
import torch

import psyolo
from psyolo.data.augmenter import Augmenter
from psyolo.data.config import TRANSFORMS, AugmentConfig
from psyolo.data.device_loader import DeviceBatchLoader, list_host_transforms
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import HostBatchLoader
from psyolo.training.build import resolve_loader_type

CPU = torch.device("cpu")
NO_COLOR = {"hue": 0, "saturation": 0, "value": 0, "transforms": {}}


def build_loaders(dataset_root, **settings):
    augmenter = Augmenter(ImageCache(read_split(dataset_root, "train"), 128), AugmentConfig(**settings))
    loaders = DeviceBatchLoader(augmenter, 4, 0, 2, CPU), HostBatchLoader(augmenter, 4, 0, 2)
    for loader in loaders:
        loader.load_images()
    return loaders


def assert_same_targets(actual, expected):
    for name in ("boxes", "labels", "image_indices"):
        assert torch.equal(getattr(actual, name)[actual.valid], getattr(expected, name)[expected.valid])


@pytest.mark.parametrize(
    ("settings", "max_mean_error", "max_error"),
    [
        ({"mosaic": 0.6, "close_mosaic": 1, "shift": 0.5, **NO_COLOR}, 0.4, 10),
        ({"mosaic": 0, "crop": 64, "crops_per_image": 1, "zoom": 0.7, "hue": 0.4, "transforms": {}}, 0.6, 12),
        *(({**NO_COLOR, "transforms": {name: 1}}, 0.4, 10) for name in ("Blur", "MedianBlur", "ToGray")),
        ({**NO_COLOR, "transforms": {"CLAHE": 1}}, 2.5, 80),  # OpenCV rounds a* and b* to 8 bits
    ],
)
def test_device_batches_match_host_batches(synthetic_dataset, settings, max_mean_error, max_error):
    """Rounding can move a pixel by one step of the 8-bit hue, which is up to 9 in a channel."""
    device_batches, host_batches = (
        list(loader.iterate_batches(0)) for loader in build_loaders(synthetic_dataset, **settings)
    )
    assert [len(batch.images) for batch in device_batches] == [4, 4, 2] * 2
    for actual, expected in zip(device_batches, host_batches, strict=True):
        assert_same_targets(actual.targets, expected.targets)
        errors = (actual.images.float() - expected.images).abs()
        assert errors.mean() <= max_mean_error and errors.max() <= max_error


def test_compiled_rendering_has_no_graph_break_and_equals_eager(synthetic_dataset):
    loader, _ = build_loaders(synthetic_dataset)
    expected = loader.load_batch(0, range(4))
    loader.compile("eager")
    assert torch.equal(loader.load_batch(0, range(4)).images, expected.images)


def test_batch_larger_than_earlier_ones_keeps_every_box(synthetic_dataset):
    device_loader, host_loader = build_loaders(synthetic_dataset, **NO_COLOR)
    first_capacity = len(device_loader.load_batch(0, [0]).targets.valid)
    actual, expected = (loader.load_batch(0, range(60)).targets for loader in (device_loader, host_loader))
    assert actual.valid.sum() > first_capacity
    assert_same_targets(actual, expected)


def test_empty_shard_gives_empty_batch(synthetic_dataset):
    batch = build_loaders(synthetic_dataset)[0].load_batch(0, [])
    assert batch.images.shape == (0, 128, 128, 3) and not batch.targets.valid.any()


def test_transforms_without_device_version_require_host_loader(monkeypatch):
    monkeypatch.setitem(TRANSFORMS.factories, "Blur", albumentations.InvertImg)
    transforms = {"Blur": 0.1, "CLAHE": 0.1, "rain": 0.1, "fog": 0}
    experiment = psyolo.override(psyolo.Experiment(), {"augment.transforms": transforms})
    assert list_host_transforms(experiment.augment) == ["Blur", "rain"]
    assert resolve_loader_type(experiment, [], torch.device("cuda")) == "host"
    with pytest.raises(psyolo.UserError, match="cannot apply the transform Blur"):
        resolve_loader_type(psyolo.override(experiment, {"train.loader": "device"}), [], CPU)


def test_device_loader_rejects_images_that_do_not_fit(synthetic_dataset, monkeypatch):
    images = ImageCache(read_split(synthetic_dataset, "train"), 128)  # 10 × 128 × 96 × 3 = 368,640 bytes
    arguments = (
        psyolo.override(psyolo.Experiment(), {"train.loader": "device"}),
        [images],
        torch.device("cuda"),
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**6, 10**9))
    assert resolve_loader_type(*arguments) == "device"
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9 * 10**5, 10**9))
    with pytest.raises(psyolo.UserError, match="to host, which streams"):
        resolve_loader_type(*arguments)
