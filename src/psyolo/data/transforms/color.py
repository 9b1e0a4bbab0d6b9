"""Color augmentation."""

import cv2
import numpy as np


def scale_hsv(image: np.ndarray, gains: np.ndarray, out: np.ndarray) -> None:
    """Multiply the hue, saturation and value of `image`, RGB uint8 [H, W, 3], by `gains` [3] into `out`.

    The channels are on OpenCV's 8-bit scale, and the hue wraps around. `out` may be `image`.
    """
    cv2.cvtColor(image, cv2.COLOR_RGB2HSV, out)
    # Six times as fast as a lookup table. The offset turns rounding into the recipe's truncation.
    cv2.transform(out, np.column_stack([np.diag(gains), np.full(3, -0.4999)]), out)
    cv2.cvtColor(out, cv2.COLOR_HSV2RGB, out)
