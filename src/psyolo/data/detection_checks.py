"""Detection of the wrong box format or class numbering in a detections file, which would score about 0."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.ops.boxes_numpy import compute_iou, xywh_to_xyxy

log = logging.getLogger(__name__)

_SAMPLE_COUNT = 300
_MATCH_CHUNK_SIZE = 20  # detections, each compared with all objects of its image at once
_MIN_EVIDENCE = 5  # detections that another reading must match
_MIN_UNEXPLAINED_EVIDENCE = 50  # matched boxes with the wrong class, if no shift of the ids explains them


def check_box_format(path: Path, rows: np.ndarray, split: Split) -> None:
    """Raise a UserError unless `rows` [N, 7] (box, score, label, image index) have pixel xywh boxes."""
    if not len(rows):
        return
    expectation = "Expected boxes as left, top, width and height, in pixels."
    # A head with unconstrained regression, such as YOLO26's, predicts a few boxes of negative size.
    if negative_count := np.count_nonzero((rows[:, 2] < 0) | (rows[:, 3] < 0)):
        message = f"{path}: {negative_count:,} of {len(rows):,} boxes have a negative width or height"
        if negative_count > len(rows) / 2:
            raise UserError(f"{message}. {expectation}")
        log.warning(f"{message}, and match no object.")
    if 0 < (maximum := np.abs(rows[:, :4]).max()) < 1.5:
        raise UserError(
            f"{path}: the maximum box value is {maximum:g}, so the boxes appear normalized. {expectation}"
        )
    sample = _sample_rows(rows, split)
    boxes = sample[:, :4]
    match_count = _count_matches(xywh_to_xyxy(boxes), sample, split)
    min_count = max(min(_MIN_EVIDENCE, len(sample)), len(sample) / 10, 4 * match_count + 1)
    alternatives: Mapping[str, np.ndarray] = {
        "two corners": boxes,
        "center, width and height": xywh_to_xyxy(boxes) - np.tile(boxes[:, 2:] / 2, 2),
    }
    for description, xyxy in alternatives.items():
        if min_count <= len(sample) and (count := _count_matches(xyxy, sample, split)) >= min_count:
            raise UserError(
                f"{path}: the boxes appear to be {description}. Read that way, {count} of the {len(sample)} "
                f"best detections lie on an object, instead of {match_count}. {expectation}"
            )


def check_class_numbering(path: Path, rows: np.ndarray, split: Split, class_ids: list[int]) -> None:
    """Raise a UserError if the detections in `rows` lie on objects, but almost never have their class.

    `class_ids` is the id that each label is expected to have in the file.
    """
    sample = _sample_rows(rows, split)
    object_labels = _match_labels(xywh_to_xyxy(sample[:, :4]), sample, split)
    offsets = (sample[:, 5] - object_labels)[object_labels >= 0]
    if not len(offsets) or (offsets == 0).mean() >= 0.1:
        return
    # Most tools count from 1, so a few detections suffice if the dataset counts from 0.
    min_count = min(_MIN_EVIDENCE, len(sample)) if class_ids[0] == 0 else _MIN_EVIDENCE
    shifts = [shift for shift in (1, -1) if (offsets == shift).sum() >= max(min_count, 0.7 * len(offsets))]
    if shifts or len(offsets) >= _MIN_UNEXPLAINED_EVIDENCE:
        cause = f"start at {class_ids[0] + shifts[0]}" if shifts else "differ from those of the dataset"
        raise UserError(
            f"{path}: the class ids appear to {cause}: {np.count_nonzero(offsets)} of {len(offsets)} "
            f"detections on an object have another class. Expected ids from {class_ids[0]} "
            f"({split.class_names[0]}) to {class_ids[-1]} ({split.class_names[-1]}), or class names."
        )


def _sample_rows(rows: np.ndarray, split: Split) -> np.ndarray:
    """Return the scored `rows` with the highest scores, at most one per object of `split`."""
    indices = np.flatnonzero(rows[:, 5] >= 0)
    count = min(_SAMPLE_COUNT, len(split.boxes), len(indices))
    return rows[indices[np.argpartition(-rows[indices, 4], count - 1)[:count]]] if count else rows[:0]


def _count_matches(xyxy: np.ndarray, rows: np.ndarray, split: Split) -> int:
    return int((_match_labels(xyxy, rows, split) >= 0).sum())


def _match_labels(xyxy: np.ndarray, rows: np.ndarray, split: Split) -> np.ndarray:
    """Return the label [N] of the object that each box overlaps most, or -1 if that IoU is below 0.5."""
    labels, image_indices = np.full(len(rows), -1), rows[:, 6].astype(np.int64)
    starts, stops = split.offsets[image_indices, 0], split.offsets[image_indices + 1, 0]
    nonempty_rows = np.flatnonzero(stops > starts)
    for chunk in np.array_split(nonempty_rows, len(rows) // _MATCH_CHUNK_SIZE + 1):
        # [chunk, objects], padded with each image's last object
        objects = starts[chunk, None] + np.arange((stops - starts)[chunk].max(initial=1))
        objects = np.minimum(objects, stops[chunk, None] - 1)
        iou = compute_iou(xyxy[chunk, None], split.boxes.take(objects, 0).astype(np.float64))
        best_objects = starts[chunk] + iou.argmax(1)
        labels[chunk] = np.where(iou.max(1) >= 0.5, split.labels[best_objects], -1)
    return labels
