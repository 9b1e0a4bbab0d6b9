"""Augmenters and batch loaders over small images with known contents."""

import cv2
import numpy as np

from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import HostBatchLoader
from tests.support.factories import make_annotations, make_split

GEOMETRY_ONLY = {"hue": 0, "saturation": 0, "value": 0, "transforms": {}}


def make_red_box_augmenter(directory, boxes, **settings):
    """Return a 128 px Augmenter over one black 256×160 image with `boxes` filled red."""
    image = np.zeros((160, 256, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right, 2] = 255
    cv2.imwrite(str(directory / "a.png"), image)
    split = make_split([directory / "a.png"], [make_annotations(boxes, size=(256, 160))], ["red"])
    return Augmenter(ImageCache(split, 128), AugmentConfig(**GEOMETRY_ONLY | settings))


def make_sample(augmenter, seed, *, mosaic=False, index=0):
    """Return the image, boxes and labels of one sample."""
    image = np.empty((augmenter.size, augmenter.size, 3), np.uint8)
    return image, *augmenter(index, np.random.default_rng(seed), image, mosaic=mosaic)


def make_batch_loader(dataset_root, batch_size=4, seed=0, worker_count=0, **settings):
    """Return a loader of three epochs at 64 px, whose albumentations transforms draw random numbers."""
    config = AugmentConfig(transforms={"GaussNoise": 0.5, "CLAHE": 0.5}, **settings)
    augmenter = Augmenter(ImageCache(read_split(dataset_root, "train"), 64), config)
    return HostBatchLoader(augmenter, batch_size, seed, epochs=3, worker_count=worker_count)
