"""Letterboxing: resizing an image, and centering it in padding."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from psyolo.data.image_io import PAD_VALUE, compute_resized_size
from psyolo.models.config import SIZE_DIVISOR

type Size = tuple[int, int]  # width, height


class Letterbox(NamedTuple):
    """The sizes of one image on its way into a model."""

    original_size: Size
    resized_size: Size
    padded_size: Size

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the padded image that the resized image covers."""
        (width, height), (padded_width, padded_height) = self.resized_size, self.padded_size
        left, top = (padded_width - width) // 2, (padded_height - height) // 2
        return slice(top, top + height), slice(left, left + width)


def plan_letterbox(size: Size, input_size: int, fixed_size: Size | None = None) -> Letterbox:
    """Scale the longest side of `size` to `input_size`, or to less if it would not fit in `fixed_size`."""
    if fixed_size:
        limits = (limit * max(size) // length for limit, length in zip(fixed_size, size, strict=True))
        input_size = min(input_size, *limits)
    resized_size = compute_resized_size(*size, input_size)
    return Letterbox(size, resized_size, fixed_size or compute_padded_size(resized_size))


def plan_padding(resized_image: np.ndarray) -> Letterbox:
    """Return the letterbox of an image [height, width, 3] that needs no resizing."""
    size = resized_image.shape[1::-1]
    return plan_letterbox(size, max(size))


def apply_letterboxes(images: Sequence[np.ndarray], letterboxes: Sequence[Letterbox]) -> np.ndarray:
    """Return a backend's input, uint8 [batch, height, width, 3]. `letterboxes` have one padded size."""
    batch = np.full((len(images), *letterboxes[0].padded_size[::-1], 3), PAD_VALUE, np.uint8)
    for padded_image, image, letterbox in zip(batch, images, letterboxes, strict=True):
        is_resized = image.shape[1::-1] == letterbox.resized_size
        padded_image[letterbox.region] = image if is_resized else cv2.resize(image, letterbox.resized_size)
    return batch


def letterbox_images(resized_images: Sequence[np.ndarray]) -> np.ndarray:
    """Do `apply_letterboxes` for uint8 images of one shape [height, width, 3] that need no resizing."""
    return apply_letterboxes(resized_images, [plan_padding(resized_images[0])] * len(resized_images))


def compute_padded_size(size: Size) -> Size:
    """Round a width and a height up to multiples of SIZE_DIVISOR."""
    width, height = size
    return width + -width % SIZE_DIVISOR, height + -height % SIZE_DIVISOR
