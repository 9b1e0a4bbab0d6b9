"""The rows of YOLO label files: boxes, boxes with extra columns, and polygons."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from psyolo.data.formats.delimited_text import read_label_files
from psyolo.data.formats.raw_annotations import MAX_BOXES_PER_IMAGE
from psyolo.data.formats.shapes import POLYGONS

_COORDINATE_TOLERANCE = 0.01  # how far a normalized coordinate may lie outside [0, 1]
_MIN_POLYGON_COLUMNS = 7
type _LongRows = Literal["unknown", "boxes", "polygons", "ambiguous"]  # the meaning of rows of 7+ columns


def read_yolo_rows(
    paths: Sequence[Path | None], num_classes: int, has_keypoints: bool
) -> tuple[np.ndarray, list[int], dict[str, int]]:
    """Return the rows [N, 5] (normalized xyxy, label) of `paths`, the row counts, and warning counts."""

    def read_rows(long_rows: _LongRows) -> tuple[np.ndarray, list[int]]:
        convert = partial(_convert_rows, num_classes=num_classes, long_rows=long_rows)
        return read_label_files(paths, convert, 8, MAX_BOXES_PER_IMAGE)

    long_rows: _LongRows = "boxes" if has_keypoints else "unknown"
    rows, row_counts = read_rows(long_rows)
    is_long = rows[:, 5] >= _MIN_POLYGON_COLUMNS
    if is_long.any() and not has_keypoints:
        rows, _ = read_rows(long_rows := _classify_long_rows(rows[is_long, 5:], bool(is_long.all())))
    polygon_count = int(is_long.sum()) if long_rows == "polygons" else 0
    extra_count = int((rows[:, 5] > 5).sum()) - polygon_count
    return (
        rows[:, :5],
        row_counts,
        {POLYGONS: polygon_count, "boxes with extra columns, which are ignored": extra_count},
    )


def _classify_long_rows(features: np.ndarray, are_all_long: bool) -> _LongRows:
    """Decide for a whole split, since one row can be a triangle or a box with a score and a track id.

    `features` [N, 3] are the last columns of `_convert_rows`. Unlike vertices, flags and ids are integers.
    """
    column_counts, has_integer_extras, ends_in_integer = features.T
    has_only_triangles = column_counts.max() < _MIN_POLYGON_COLUMNS + 2
    if has_integer_extras.all() or (has_only_triangles and are_all_long and ends_in_integer.all()):
        return "boxes"
    return "ambiguous" if has_only_triangles else "polygons"


def _convert_rows(rows: np.ndarray, num_classes: int, long_rows: _LongRows) -> np.ndarray:
    """Return [N, 8]: normalized xyxy, label, column count, has_integer_extras, ends_in_integer."""
    if (column_count := rows.shape[1]) < 5:
        raise ValueError("expected a class index, then center x, center y, width and height, or a polygon")
    labels, is_long = rows[:, 0], column_count >= _MIN_POLYGON_COLUMNS
    if (labels != labels.round().clip(0, num_classes - 1)).any():
        raise ValueError(f"unknown class {labels[0]:g}: expected an index from 0 to {num_classes - 1}")
    if is_long and long_rows == "ambiguous":
        raise ValueError(
            f"a row of {column_count} numbers is either a triangle or a box with extra columns. "
            "Remove the extra columns, or repeat a vertex of the triangle"
        )
    is_polygon = is_long and long_rows == "polygons"
    # An unpaired number after the vertices is a score.
    values = rows[:, 1 : column_count - 1 + column_count % 2] if is_polygon else rows[:, 1:5]
    if values.max() >= 1.5:
        raise ValueError("the coordinates appear to be pixels. Divide them by the image's width and height")
    if is_long and long_rows != "boxes" and values.min() > -0.5:
        points = values.reshape(len(rows), -1, 2)
        boxes = [points.min(1), points.max(1)]
    else:
        centers, sizes = values[:, :2], values[:, 2:]
        if (
            values.max() > 1 + _COORDINATE_TOLERANCE
            or centers.min() < -_COORDINATE_TOLERANCE
            or sizes.min() < 0
        ):
            raise ValueError("center and size must be normalized to the range 0 to 1")
        boxes = [centers - sizes / 2, centers + sizes / 2]
    features = [np.full(len(rows), column_count), (rows[:, 5:] % 1 == 0).all(1), rows[:, -1] % 1 == 0]
    return np.column_stack([*boxes, labels, *features])
