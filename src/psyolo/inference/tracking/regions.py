"""Counting lines and zones: parsing and drawing."""

from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import numpy as np

from psyolo.errors import UserError

# Names mapped to xy points; or a sequence of point lists and of strings "[NAME=]X1,Y1,X2,Y2,...".
type RegionSpecs = Mapping[str, Any] | Iterable[Any] | str | None
type Regions = dict[str, np.ndarray]  # the points [N, 2] of each line or zone, by name

_COLOR = (255, 255, 0)
_MAX_COORDINATE = 1e6


def parse_regions(specs: RegionSpecs, kind: str) -> Regions:
    """Return the points of each region by name. `kind` is "line" or "zone", which also names unnamed ones."""
    entries = [] if specs is None else [specs] if isinstance(specs, str) else specs
    regions: Regions = {}
    for number, (name, value) in enumerate(
        entries.items() if isinstance(entries, Mapping) else (("", entry) for entry in entries), 1
    ):
        coordinates = value
        if isinstance(value, str):
            prefix, _, text = value.rpartition("=")
            name, coordinates = name or prefix, text.split(",")
        name = str(name) or f"{kind}{number}"
        if name in regions:
            raise UserError(f"Two {kind}s are named '{name}'. Give each a unique name.")
        try:
            points = np.array(coordinates, np.float64).reshape(-1, 2)
        except (TypeError, ValueError):
            points = np.empty((0, 2))
        if not _is_valid_region(points, kind):
            expected = "two distinct points" if kind == "line" else "three or more points around an area"
            example = "gate=0,540,1920,540" if kind == "line" else "lot=0,0,400,0,400,300"
            raise UserError(f"Invalid {kind} {value!r}: expected {expected}, in pixels, such as '{example}'.")
        regions[name] = points
    return regions


def _is_valid_region(points: np.ndarray, kind: str) -> bool:
    if len(points) < 2 or not 1 < abs(points).max() < _MAX_COORDINATE:  # up to 1, they are normalized
        return False
    rank = np.linalg.matrix_rank(points - points[0])
    return bool(len(points) == 2 and rank == 1 if kind == "line" else rank == 2)


def is_outside_frame(points: np.ndarray, width: int, height: int) -> bool:
    """Return whether the bounding box of `points` [N, 2] is disjoint from the interior of the frame."""
    return bool((points.max(0) <= 0).any() or (points.min(0) >= (width, height)).any())


def draw_regions(canvas: np.ndarray, regions: Iterable[tuple[str, np.ndarray]]) -> None:
    """Draw each (caption, points) of `regions` onto an RGB uint8 `canvas`, in place."""
    height, width = canvas.shape[:2]
    font_scale, thickness = max(max(width, height) / 2400, 0.35), 1 + max(width, height) // 1200
    for caption, points in regions:
        pixels = points.clip(-_MAX_COORDINATE, _MAX_COORDINATE).round().astype(np.int32)
        cv2.polylines(canvas, [pixels], True, _COLOR, thickness)
        x, y = pixels.mean(0).astype(int).tolist()
        cv2.putText(
            canvas, caption, (x + 4, y - 6), cv2.FONT_HERSHEY_SIMPLEX, font_scale, _COLOR, 1, cv2.LINE_AA
        )
