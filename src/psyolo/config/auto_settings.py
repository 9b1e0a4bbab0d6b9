"""Resolves `auto` settings: image size, crop size and zoom by the dataset, and batch size by the device."""

from typing import Any

import numpy as np
import torch

from psyolo.config.experiment import Experiment
from psyolo.data.split import Split
from psyolo.models.config import SIZE_DIVISOR
from psyolo.utils.config import iterate_fields, override

# The values for VisDrone, which stand in where there is no dataset, as in `info` and `bench`.
_NOMINAL_SETTINGS = {"train.image_size": 1280, "augment.crop": 384, "augment.zoom": 0.25}
_BATCH_SETTINGS = ("train.batch_size", "train.nominal_batch_size")

_IMAGE_SIZES = (640, 960, 1280, 1920)  # a box at stride 64 spans at most 1,920 px
_MIN_MEDIAN_LENGTH, _MIN_LENGTH = 14, 6  # input pixels, of a class's median object and of the smallest ones
_MIN_CROP_SIZE = 256

_BASE_BATCH_SIZE, _CPU_BATCH_PIXELS = 24, 24 * 256**2
_PIXELS_PER_MULTIPROCESSOR = 72_000  # beyond this, a larger batch makes fewer updates and is no faster
_GPU_BYTES_PER_PIXEL = 3_500  # the activations of the widest model, beside resident images
_MIN_BATCHES_PER_EPOCH = 32


def list_auto_settings(experiment: Experiment) -> list[str]:
    """Return the dotted names of the settings that this module still has to resolve."""
    names = (*_NOMINAL_SETTINGS, *_BATCH_SETTINGS)
    return [name for name, value, _ in iterate_fields(experiment) if name in names and value == "auto"]


def resolve_data_settings(experiment: Experiment, train_split: Split | None) -> Experiment:
    """Fit an `auto` image size, crop size and zoom to the object sizes of each class of `train_split`."""
    auto_names = _NOMINAL_SETTINGS.keys() & list_auto_settings(experiment)
    values: dict[str, Any] = _NOMINAL_SETTINGS
    if auto_names and train_split is not None:
        values = _fit_object_sizes(
            train_split, None if "train.image_size" in auto_names else experiment.train.image_size
        )
    return override(experiment, {name: values[name] for name in auto_names})


def resolve_batch_size(
    experiment: Experiment, image_count: int, device: torch.device, world_size: int
) -> Experiment:
    """Fit an `auto` batch size to `device`, for a train split of `image_count` images.

    The data settings must be resolved. An `auto` nominal batch size equals an `auto` batch size, and
    is otherwise _BASE_BATCH_SIZE.
    """
    auto_names, batch_size = list_auto_settings(experiment), _BASE_BATCH_SIZE
    if "train.batch_size" in auto_names:
        crop_size = experiment.augment.crop
        sample_pixels = (crop_size or experiment.train.image_size) ** 2
        batch_size = min(max(round(_CPU_BATCH_PIXELS / sample_pixels), 2), _BASE_BATCH_SIZE)
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            pixels = min(
                properties.multi_processor_count * _PIXELS_PER_MULTIPROCESSOR,
                properties.total_memory // _GPU_BYTES_PER_PIXEL,
            )
            sample_count = image_count * (experiment.augment.crops_per_image if crop_size else 1)
            batch_size = max(
                batch_size,
                min(world_size * (pixels // sample_pixels), sample_count // _MIN_BATCHES_PER_EPOCH),
            )
        batch_size = max(batch_size, world_size)
    return override(experiment, {name: batch_size for name in _BATCH_SETTINGS if name in auto_names})


def _fit_object_sizes(split: Split, image_size: int | None) -> dict[str, float]:
    # Each object's longer side, as a fraction of its image's longer side.
    lengths = ((split.boxes[:, 2:] - split.boxes[:, :2]).max(1) * split.compute_box_scales(1))[
        ~split.is_crowd
    ]
    labels = split.labels[~split.is_crowd]
    percentiles = np.array(
        [np.percentile(lengths[labels == label], [10, 50, 95]) for label in np.unique(labels)]
    )
    # The percentiles over all objects cover sizes that are rare within their class.
    smallest, largest = np.percentile(lengths, [4, 99])
    if image_size is None:
        native_size = _round_up_size(np.median(split.image_sizes.max(1)))
        required_size = max(_MIN_MEDIAN_LENGTH / percentiles[:, 1].min(), _MIN_LENGTH / smallest)
        # Upscaling by more than two adds no detail.
        sizes = [
            min(max(native_size, 64), _IMAGE_SIZES[0]),
            *(size for size in _IMAGE_SIZES if size <= 2 * native_size),
        ]
        image_size = next((size for size in sizes if size >= required_size), sizes[-1])
    crop_size = _round_up_size(2 * image_size * max(percentiles[:, 2].max(), largest))
    zoom = 1 - _MIN_LENGTH / (
        image_size * percentiles[:, 0].min()
    )  # zooming out keeps small objects learnable
    return {
        "train.image_size": image_size,
        "augment.crop": min(max(crop_size, _MIN_CROP_SIZE), image_size),
        "augment.zoom": float(np.clip(round(20 * zoom) / 20, 0.1, 0.4)),
    }


def _round_up_size(length: float) -> int:
    return int(np.ceil(length / SIZE_DIVISOR)) * SIZE_DIVISOR
