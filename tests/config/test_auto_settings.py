from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import psyolo
from psyolo.config.auto_settings import list_auto_settings, resolve_batch_size, resolve_data_settings
from tests.support.factories import make_annotations, make_split

H100 = SimpleNamespace(multi_processor_count=132, total_memory=80 * 10**9)
LAPTOP_GPU = SimpleNamespace(multi_processor_count=132, total_memory=8 * 10**9)


def resolve_sizes(lengths_by_class, native_size=(1280, 720), **overrides):
    """Return the image size, crop size and zoom for square objects of these side lengths."""
    objects = [(length, label) for label, lengths in enumerate(lengths_by_class) for length in lengths]
    corners = [(index % 50, index // 50) for index in range(len(objects))]  # readers drop duplicate boxes
    boxes = [[x, y, x + length, y + length] for (x, y), (length, _) in zip(corners, objects, strict=True)]
    labels = [label for _, label in objects]
    split = make_split([Path("a.jpg")], [make_annotations(boxes, labels, size=native_size)], list("abc"))
    experiment = resolve_data_settings(psyolo.override(psyolo.get_config("ps-yolo-plus-n"), overrides), split)
    return experiment.train.image_size, experiment.augment.crop, experiment.augment.zoom


@pytest.mark.parametrize(
    ("lengths_by_class", "expected"),
    [
        ([[40] * 100], (640, 256, 0.4)),
        ([[40] * 100, [16] * 10], (1280, 256, 0.4)),  # the smallest class sets the image size
        ([[8] * 20 + [16] * 80, [180] * 10], (1280, 384, 0.25)),
        ([[6] * 100], (1920, 256, 0.35)),
        ([[16] * 1000, [690] * 2], (1280, 1280, 0.4)),  # a rare class of large objects sets the crop size
        ([[16] * 96 + [690] * 4], (1280, 1280, 0.4)),  # as do large objects that are rare in their class
    ],
)
def test_data_settings_follow_object_sizes(lengths_by_class, expected):
    assert resolve_sizes(lengths_by_class) == expected


def test_small_images_are_upscaled_at_most_twice():
    assert resolve_sizes([[40] * 9], (320, 240))[0] == 320
    assert resolve_sizes([[4] * 9], (320, 240))[0] == 640


def test_explicit_image_size_is_kept_and_scales_crop():
    assert resolve_sizes([[100] * 9], **{"train.image_size": 2560})[:2] == (2560, 416)


def test_paper_configs_have_no_auto_setting():
    assert list_auto_settings(psyolo.get_config("ps-yolo-n")) == []


@pytest.mark.parametrize(
    ("card", "crop_size", "image_count", "world_size", "expected"),
    [
        (None, 256, 6471, 1, 24),
        (None, 128, 6471, 1, 24),
        (None, 1280, 6471, 1, 2),
        (H100, 384, 6471, 1, 64),
        (H100, 384, 6471, 2, 128),
        (H100, 384, 200, 1, 25),  # 32 batches per epoch
        (LAPTOP_GPU, 384, 6471, 1, 15),
    ],
)
def test_auto_batch_size_follows_device(monkeypatch, card, crop_size, image_count, world_size, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    experiment = psyolo.override(psyolo.get_config("yolo11-n-fast"), {"augment.crop": crop_size})
    config = resolve_batch_size(
        experiment, image_count, torch.device("cuda" if card else "cpu"), world_size
    ).train
    assert config.batch_size == config.nominal_batch_size == expected


def test_explicit_small_batch_accumulates_to_base_batch_size():
    experiment = psyolo.override(psyolo.get_config("yolo11-n-fast"), {"train.batch_size": 8})
    config = resolve_batch_size(experiment, 100, torch.device("cpu"), 1).train
    assert (config.batch_size, config.nominal_batch_size) == (8, 24)
