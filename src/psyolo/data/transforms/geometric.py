"""The geometry of mosaic, crop, zoom and flip, for a whole batch. Both loaders use it.

A sample shows up to four tiles, each an image on a square canvas. The canvas is never allocated: each tile
is warped directly into its window of the sample. Shapes use B for samples and K for tiles per sample.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from psyolo.data.image_io import PAD_VALUE
from psyolo.ops.boxes_numpy import compute_areas

# An augmented box is trained on only if it passes these three limits.
MIN_BOX_SIZE = 2  # input pixels
_MAX_ASPECT_RATIO, _MIN_VISIBLE_FRACTION = 100, 0.1


class AffineTransforms(NamedTuple):
    """Row i maps a point of its canvas to `zooms[i] * point + origins[i]` in the sample."""

    canvas_sizes: np.ndarray  # [N]
    zooms: np.ndarray  # [N]
    origins: np.ndarray  # [N, 2]


def project_tiles(
    image_indices: np.ndarray,
    corners: np.ndarray,
    image_sizes: np.ndarray,
    affine: AffineTransforms,
    size: int,
) -> np.ndarray:
    """Return the tiles [B, K, 8] of samples of `size` pixels, as both renderers take them.

    The images `image_indices` [B, K] have the xy `corners` and `image_sizes` [B, K, 2] on the canvas.
    A tile's columns are its image index, the xyxy window of the sample whose pixel centers it covers, and
    the xy shift and the zoom that map the image's pixel centers into that window.
    """
    zooms, origins = affine.zooms[:, None, None], affine.origins[:, None]
    canvas_ends = np.minimum(corners + image_sizes, affine.canvas_sizes[:, None, None])
    starts = np.ceil(np.maximum(corners, 0) * zooms + origins - 0.5).clip(min=0)
    ends = np.ceil(canvas_ends * zooms + origins - 0.5).clip(max=size)
    shifts = (corners + 0.5) * zooms + origins - 0.5 - starts
    return np.dstack(
        [image_indices, starts, ends, shifts, np.broadcast_to(zooms[..., 0], image_indices.shape)]
    )


def warp_boxes(
    canvas_boxes: np.ndarray, affine: AffineTransforms, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Map each xyxy box [N, 4] by its row of `affine`. Return the clipped boxes and a keep mask [N]."""
    unclipped = np.minimum(np.maximum(canvas_boxes, 0), affine.canvas_sizes[:, None]) * affine.zooms[:, None]
    unclipped += np.tile(affine.origins, 2)
    boxes = unclipped.clip(0, size)
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    short_side, long_side = np.minimum(width, height), np.maximum(width, height)
    keep_mask = (short_side > MIN_BOX_SIZE) & (long_side < _MAX_ASPECT_RATIO * short_side)
    keep_mask &= width * height > _MIN_VISIBLE_FRACTION * compute_areas(unclipped)
    return boxes.astype(np.float32), keep_mask


def flip_boxes(boxes: np.ndarray, is_flipped: np.ndarray, size: int) -> np.ndarray:
    """Return xyxy `boxes` [N, 4], mirrored in a sample of `size` pixels where `is_flipped` [N]."""
    flipped = boxes.copy()
    flipped[:, ::2] = np.where(is_flipped[:, None], size - boxes[:, 2::-2], boxes[:, ::2])
    return flipped


def warp_tiles(tiles: np.ndarray, read_rows: Callable[[int, int, int], np.ndarray], out: np.ndarray) -> None:
    """Warp one sample's `tiles` [K, 8] into `out`, uint8 [size, size, 3], and fill the rest with PAD_VALUE.

    `read_rows(image_index, start, end)` is called for the visible rows only, right before their warp, so that
    they are still in the CPU cache. `end` may exceed the image's height.
    """
    out.fill(PAD_VALUE)
    for *integers, shift_x, shift_y, zoom in tiles.tolist():
        image_index, x0, y0, x1, y1 = map(int, integers)
        if x0 < x1 and y0 < y1:
            start = max(math.floor(-shift_y / zoom) - 1, 0)
            pixels = read_rows(image_index, start, math.ceil((y1 - y0 - shift_y) / zoom) + 2)
            matrix = np.array([[zoom, 0, shift_x], [0, zoom, shift_y + start * zoom]])
            cv2.warpAffine(
                pixels, matrix, (x1 - x0, y1 - y0), out[y0:y1, x0:x1], borderMode=cv2.BORDER_REPLICATE
            )
