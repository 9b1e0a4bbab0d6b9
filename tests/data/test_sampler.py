import numpy as np
import pytest

from psyolo.data.config import AugmentConfig
from psyolo.data.sampler import compute_sampling_weights


@pytest.mark.parametrize("seed", range(20))
def test_sampling_weights_equal_per_object_reference(seed):
    rng = np.random.default_rng(seed)
    image_count, object_count = int(rng.integers(1, 300)), int(rng.integers(200)) * bool(seed)
    labels = rng.geometric(0.2, object_count)
    image_indices = np.sort(rng.integers(image_count, size=object_count))
    expected = np.zeros(object_count)
    for index, label in enumerate(labels):
        class_images = image_indices[labels == label]
        deficit = max(0.125 - len(set(class_images)) / image_count, 0)
        expected[index] = min(deficit / len(class_images), 10 / (4 * image_count))
    if expected.sum() > 1 / 3:
        expected /= 3 * expected.sum()
    config = AugmentConfig(mosaic=0, crop=64, crop_balance=0.125)
    np.testing.assert_allclose(compute_sampling_weights(labels, image_indices, image_count, config), expected)
