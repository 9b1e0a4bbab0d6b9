"""Tiled detection in a raster, of which only a few windows are in memory at a time."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import cv2
import numpy as np
from tqdm import tqdm

from psyolo.data.image_io import MAX_JPEG_SIDE_LENGTH, MAX_PIXELS, IntensityRange
from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.raster import Raster
from psyolo.inference.tiling import merge_tile_detections
from psyolo.ops.boxes_numpy import compute_areas
from psyolo.structures import Detections

if TYPE_CHECKING:
    from psyolo.inference.predictor import Predictor

log = logging.getLogger(__name__)

MAX_OVERVIEW_PIXELS = 32_000_000
_NO_DETECTIONS = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))


def detect_in_raster(
    raster: Raster, predictor: "Predictor", intensity_range: IntensityRange | None
) -> tuple[np.ndarray, Detections]:
    """Return an RGB image of at most MAX_OVERVIEW_PIXELS, and the detections in the raster's own pixels.

    As for a photo, the whole image is detected besides its tiles, unless it exceeds MAX_OVERVIEW_PIXELS.
    """
    width, height = raster.size
    windows = predictor.compute_windows(width, height)
    if compute_areas(windows[-1]) > MAX_PIXELS:
        raise UserError(f"{raster.path} ({width}x{height}) needs tiles. Set `tile` to auto or at most 13000.")
    is_reduced = width * height > MAX_OVERVIEW_PIXELS
    scale = math.sqrt(MAX_OVERVIEW_PIXELS / (width * height))
    scale = min(scale, MAX_JPEG_SIDE_LENGTH / max(width, height)) if is_reduced else 1
    overview = np.zeros((max(int(height * scale), 1), max(int(width * scale), 1), 3), np.uint8)
    overview_windows = (windows * np.tile(overview.shape[1::-1], 2) / windows[0, [2, 3, 2, 3]]).round()
    tile_indices = range(1, len(windows)) or range(1)
    pending_masks: deque[tuple[int, np.ndarray]] = deque()

    def read_tiles() -> Iterator[Frame]:
        for index in tqdm(tile_indices, raster.path.name, unit="tile", leave=False, disable=None):
            if pixels := raster.read_window(windows[index].tolist(), intensity_range):
                left, top, right, bottom = overview_windows[index].astype(int)
                if right > left and bottom > top:
                    overview[top:bottom, left:right] = _reduce_image(pixels[0], (right - left, bottom - top))
                pending_masks.append((index, pixels[1]))
                yield Frame(pixels[0])

    window_detections, detected_count = [_NO_DETECTIONS] * len(windows), 0
    unfiltered_predictor = predictor.with_options(classes=None)  # as in a photo, classes are filtered last
    results = unfiltered_predictor.predict_frames(read_tiles(), parallel=len(windows) > 1)
    with raster.limit_cache(int(windows[-1, 3] - windows[-1, 1])), closing(results):
        for _, detections in results:
            index, is_valid = pending_masks.popleft()
            window_detections[index] = _drop_no_data_boxes(detections, is_valid)
            detected_count += 1
    if len(windows) > 1 and not is_reduced and (pixels := raster.read_window(windows[0], intensity_range)):
        detections = unfiltered_predictor.with_options(tile=None).predict_image(pixels[0])
        overview, window_detections[0] = pixels[0], _drop_no_data_boxes(detections, pixels[1])
    if len(windows) > 1:
        log.info(
            f"{raster.path}: {width}x{height} pixels in {len(windows) - 1:,} tiles, of which "
            f"{len(tile_indices) - detected_count:,} have no data."
            + (" Its overview has {}x{} pixels.".format(*overview.shape[1::-1]) if is_reduced else "")
        )
    detections = merge_tile_detections(window_detections, windows, predictor.config.multi_label)
    return overview, predictor.filter_classes(detections)


def _reduce_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with antialiasing. Halving first is several times faster than INTER_AREA at other ratios."""
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)


def _drop_no_data_boxes(detections: Detections, is_valid: np.ndarray) -> Detections:
    """Keep the boxes that contain a valid pixel."""
    corners = np.hstack([np.floor(detections.boxes[:, :2]), np.ceil(detections.boxes[:, 2:])]).astype(int)
    has_data = [is_valid[top:bottom, left:right].any() for left, top, right, bottom in corners.tolist()]
    return detections[np.array(has_data, bool)]
