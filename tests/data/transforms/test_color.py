import cv2
import numpy as np
import pytest

from psyolo.data.transforms.color import scale_hsv


@pytest.mark.parametrize("seed", range(5))
def test_scale_hsv_equals_truncating_lookup_table(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
    gains = 1 + rng.uniform(-1, 1, 3) * (0.4, 0.7, 0.4)
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV) * gains
    hsv[..., 0] %= 180
    expected = cv2.cvtColor(hsv.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2RGB)
    actual = np.empty_like(image)
    scale_hsv(image, gains, actual)
    assert (np.abs(actual.astype(int) - expected) > 1).mean() < 0.002
