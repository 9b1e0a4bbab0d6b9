"""Object counts, object sizes and train/val duplicates of a dataset. Crowd boxes are not counted."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from psyolo.config.experiment import Experiment
from psyolo.data.image_cache import ImageCache
from psyolo.data.split import Split
from psyolo.data.transforms.geometric import MIN_BOX_SIZE
from psyolo.losses.assigners.candidates import count_candidates
from psyolo.ops.boxes_numpy import compute_areas

_PERCENTILES = (5, 25, 50, 75, 95)


def count_objects_by_class(split: Split) -> dict[str, int]:
    """Return the object count of each class name."""
    counts = np.bincount(split.labels[~split.is_crowd], minlength=len(split.class_names))
    return dict(zip(split.class_names, counts.tolist(), strict=True))


def count_objects_by_image(split: Split) -> np.ndarray:
    """Return the object counts [image_count]."""
    return np.bincount(split.compute_image_indices()[~split.is_crowd], minlength=len(split))


def count_objects_by_size(split: Split) -> dict[str, int]:
    """Return the object count of each COCO area range, in original pixels."""
    areas = split.get_exact_geometry()[:, 4]
    ranges = np.digitize(
        np.where(np.isnan(areas), compute_areas(split.boxes), areas)[~split.is_crowd], [32**2, 96**2]
    )
    return dict(zip(("small", "medium", "large"), np.bincount(ranges, minlength=3).tolist(), strict=True))


def describe_split(split: Split, experiment: Experiment, strides: Sequence[int]) -> dict[str, Any]:
    """Return the `check` report of `split`, for training `experiment` on a model with these `strides`.

    An object is unassignable if, resized to the input size, it is dropped as too thin or has no anchor point.
    """
    size, object_counts = experiment.train.image_size, count_objects_by_image(split)
    clipped_boxes = split.boxes.clip(0, np.tile(split.image_sizes[split.compute_image_indices()], 2))
    boxes = (clipped_boxes * split.compute_box_scales(size)[:, None])[~split.is_crowd]
    is_too_thin = (boxes[:, 2:] - boxes[:, :2]).min(1) <= MIN_BOX_SIZE
    grid_sizes = tuple((size // stride, size // stride, stride) for stride in strides)
    anchor_counts = count_candidates(torch.from_numpy(boxes), grid_sizes, experiment.loss.assigner_min_size)
    percentiles = np.percentile(split.compute_object_sizes(size), _PERCENTILES).round(1).tolist()
    return {
        "images": len(split),
        "objects": len(boxes),
        "crowds": int(split.is_crowd.sum()),
        "ignored_regions": len(split.ignored_regions),
        "images_without_objects": int((object_counts == 0).sum()),
        "max_objects_per_image": int(object_counts.max()),
        "by_class": count_objects_by_class(split),
        "by_size": count_objects_by_size(split),
        "size_percentiles_at_input": dict(zip(map(str, _PERCENTILES), percentiles, strict=True)),
        "unassignable_objects": int((is_too_thin | (anchor_counts.numpy() == 0)).sum()),
        "notes": dict(split.warning_counts),
    }


def find_duplicate_images(train: ImageCache, val: ImageCache) -> list[dict[str, str]]:
    """Return the path pairs of images with equal resized pixels, whatever their file names and formats."""
    # One row rules out most images, so that few are read whole.
    train_rows, val_rows = _hash_middle_rows(train), _hash_middle_rows(val)
    common_rows = set(train_rows).intersection(val_rows)
    train_entries, val_entries = (
        _hash_images(images, [index for index, digest in enumerate(rows) if digest in common_rows])
        for images, rows in ((train, train_rows), (val, val_rows))
    )
    train_paths = dict(train_entries)
    return [
        {"train": train_paths[digest], "val": path} for digest, path in val_entries if digest in train_paths
    ]


def _hash_middle_rows(images: ImageCache) -> list[bytes]:
    def hash_row(index: int, row: int) -> bytes:
        return hashlib.sha256(images.read_rows(index, row, row + 1).data).digest()

    with ThreadPoolExecutor(images.count_decoding_threads()) as executor:
        return list(
            executor.map(hash_row, range(len(images.split)), (images.image_sizes[:, 1] // 2).tolist())
        )


def _hash_images(images: ImageCache, indices: Sequence[int]) -> list[tuple[bytes, str]]:
    """Return the digest and the path of each image at `indices`."""

    def hash_image(index: int) -> tuple[bytes, str]:
        return hashlib.sha256(images[index].data).digest(), str(images.split.get_image_path(index))

    with ThreadPoolExecutor(images.count_decoding_threads()) as executor:
        return list(executor.map(hash_image, indices))
