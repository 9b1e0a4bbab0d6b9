"""Class-balanced sampling of crops."""

import numpy as np

from psyolo.data.config import AugmentConfig

_MAX_CROPS_PER_OBJECT = 10  # expected per epoch, so that one mislabeled object cannot dominate training
_MAX_RESAMPLED_FRACTION = 1 / 3  # of all crops, however many classes are rare


def compute_sampling_weights(
    labels: np.ndarray, image_indices: np.ndarray, image_count: int, config: AugmentConfig
) -> np.ndarray:
    """Return the probability [object_count] that each object replaces the next scheduled crop.

    Object i has class `labels[i]` and lies in image `image_indices[i]`. A class gets the difference between
    `config.crop_balance` and the fraction of images that contain it, divided evenly among its objects.
    """
    class_image_pairs = np.unique(labels.astype(np.int64) * image_count + image_indices)
    image_fractions = np.bincount(class_image_pairs // image_count) / image_count
    weights = (config.crop_balance - image_fractions).clip(min=0)[labels] / np.bincount(labels)[labels]
    weights = weights.clip(max=_MAX_CROPS_PER_OBJECT / (image_count * config.crops_per_image))
    return weights / max(weights.sum() / _MAX_RESAMPLED_FRACTION, 1)
