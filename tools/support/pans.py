"""Simulated camera pans over still images with known boxes. The baseline's environment imports this too."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

FPS = 30
_VIEW_FRACTION = 0.65  # of the image's width and height
_MAX_ROTATION_DEGREES, _MAX_ZOOM, _JITTER_PIXELS = 4, 0.08, 1.5
_MOVER_COUNT, _MOVER_SPEEDS = 15, (0.05, 1.2)  # in object sizes per frame


class Pan(NamedTuple):
    """A JSON-serializable description of one sequence."""

    image_path: str
    boxes: list[list[float]]
    ignored_regions: list[list[float]]
    speed: float  # of the camera, in pixels per frame
    has_movers: bool  # copies of the image's objects move across it
    frame_count: int
    seed: int


class PanFrame(NamedTuple):
    image: np.ndarray  # RGB uint8
    boxes: np.ndarray  # of the objects whose centers are in view, clipped to the frame
    ids: np.ndarray
    ignored_regions: np.ndarray


def render_pan(pan: Pan) -> Iterator[PanFrame]:
    """Yield the frames of a camera that follows an elliptical arc while it rotates, zooms and jitters."""
    rng, source = np.random.default_rng(pan.seed), cv2.imread(pan.image_path, cv2.IMREAD_COLOR_RGB)
    source_size = np.array(source.shape[1::-1])
    size, radii = (
        (source_size * _VIEW_FRACTION).astype(int),
        source_size * (1 - _VIEW_FRACTION) * [0.38, 0.25],
    )
    phases, boxes = rng.uniform(0, 2 * np.pi, 3), np.array(pan.boxes)
    mover_boxes = boxes[rng.choice(len(boxes), _MOVER_COUNT * pan.has_movers)].round().astype(int)
    extents = mover_boxes[:, 2:] - mover_boxes[:, :2]
    speeds = np.exp(rng.uniform(*np.log(_MOVER_SPEEDS), len(extents))) * np.sqrt(extents.prod(1))
    headings, turn_rates = rng.uniform(0, 2 * np.pi, len(extents)), rng.normal(0, 0.01, len(extents))
    corners = rng.uniform(0.25, 0.75, extents.shape) * source_size
    for index in range(pan.frame_count):
        scene, headings = source.copy(), headings + turn_rates
        corners = corners + speeds[:, None] * np.column_stack([np.cos(headings), np.sin(headings)])
        moved_boxes = np.hstack([corners.round(), corners.round() + extents]).astype(int)
        is_pasted = (moved_boxes[:, :2] >= 0).all(1) & (moved_boxes[:, 2:] <= source_size).all(1)
        for (x1, y1, x2, y2), (left, top, right, bottom) in zip(
            moved_boxes[is_pasted], mover_boxes[is_pasted], strict=True
        ):
            scene[y1:y2, x1:x2] = source[top:bottom, left:right]

        angle = phases[0] + index * pan.speed / radii.mean()
        center = source_size / 2 + radii * [np.cos(angle), np.sin(angle)] + rng.normal(0, _JITTER_PIXELS, 2)
        rotation = _MAX_ROTATION_DEGREES * np.sin(phases[1] + index / 12)
        zoom = 1 + _MAX_ZOOM * (1 + np.sin(phases[2] + index / 15))
        matrix = cv2.getRotationMatrix2D(center.tolist(), rotation, zoom)
        matrix[:, 2] += size / 2 - center
        frame_boxes = _transform_boxes(np.vstack([boxes, moved_boxes]), matrix)
        centers = (frame_boxes[:, :2] + frame_boxes[:, 2:]) / 2
        is_visible = ((centers >= 0) & (centers < size)).all(1)
        is_visible[len(boxes) :] &= is_pasted
        yield PanFrame(
            cv2.warpAffine(scene, matrix, size.tolist()),
            frame_boxes[is_visible].clip(0, np.tile(size, 2)),
            np.flatnonzero(is_visible),
            _transform_boxes(np.reshape(pan.ignored_regions, (-1, 4)), matrix),
        )


def _transform_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Move the centers and scale the sizes. The rotation is too small to change an object's extent."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    half_extents = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.hypot(*matrix[0, :2])
    return np.hstack([centers - half_extents, centers + half_extents])
