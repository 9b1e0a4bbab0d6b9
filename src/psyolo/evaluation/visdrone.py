"""The protocol of the official VisDrone DET toolkit (version 1.0.4)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psyolo.evaluation import curves, matching
from psyolo.evaluation.matching import IOU_50_INDEX, IOU_75_INDEX, IOU_THRESHOLDS, EvaluationIndex, FlatBoxes
from psyolo.ops.boxes_numpy import compute_box_sizes, compute_intersections
from psyolo.ops.ragged import compute_group_ranks
from psyolo.structures import Annotations

MAX_DETECTIONS = 500
_RECALL_LIMITS = (1, 10, 100, MAX_DETECTIONS)
_IOU_THRESHOLDS = IOU_THRESHOLDS.round(2)


def score_split(index: EvaluationIndex, class_names: Sequence[str]) -> dict[str, Any]:
    """Return AP and AR as fractions of 1, without the boxes that lie in ignored regions."""
    object_mask = _compute_keep_mask(index.ground_truth, index.annotations)
    detection_mask = _compute_keep_mask(index.input_detections, index.annotations)
    # The toolkit's limits keep the first rows of an image's file, regardless of class and score.
    ranks = np.full(len(detection_mask), MAX_DETECTIONS)
    ranks[detection_mask] = compute_group_ranks(index.input_detections.image_indices[detection_mask])
    ranks, is_crowd = ranks[index.input_indices], index.is_crowd
    candidates = index.candidates[object_mask[index.candidates.object_indices]]

    object_counts = index.count_objects_by_class(object_mask).clip(min=1)  # includes crowds, unlike COCO
    recall = np.zeros((len(_RECALL_LIMITS), len(IOU_THRESHOLDS), index.num_classes))
    for row, limit in enumerate(_RECALL_LIMITS):
        pairs = candidates[ranks[candidates.detection_indices] < limit]
        matches = [matching.match_detections(pairs, iou, is_crowd, is_crowd) for iou in _IOU_THRESHOLDS]
        for column, objects in enumerate(matched.object_indices for matched in matches):
            recall[row, column] = index.count_objects_by_class(objects[~is_crowd[objects]]) / object_counts
    # AP uses the matches of the last limit, MAX_DETECTIONS.
    result = curves.MatchResult(matches, ranks < MAX_DETECTIONS, is_crowd)
    precision_sums = [list(map(np.sum, row)) for row in curves.iterate_precision_curves(index, result)]
    ap = np.array(precision_sums) / object_counts

    # The toolkit weights each class by the number of images that contain it.
    group_ids = np.unique(index.compute_group_ids(index.ground_truth)[object_mask])
    weights = np.bincount(group_ids % index.num_classes, minlength=index.num_classes)

    def compute_weighted_mean(table: np.ndarray) -> float | None:
        return float(np.average(table, -1, weights).mean()) if weights.any() else None

    object_images = index.ground_truth.image_indices[object_mask & ~is_crowd]
    return {
        "AP": compute_weighted_mean(ap),
        "AP50": compute_weighted_mean(ap[IOU_50_INDEX]),
        "AP75": compute_weighted_mean(ap[IOU_75_INDEX]),
        **{f"AR{limit}": compute_weighted_mean(recall[row]) for row, limit in enumerate(_RECALL_LIMITS)},
        "max_detections": MAX_DETECTIONS,
        "recall_lost_to_cap": curves.compute_truncated_fraction(object_images, MAX_DETECTIONS),
    }


def _compute_keep_mask(boxes: FlatBoxes, annotations: Sequence[Annotations]) -> np.ndarray:
    """Return which boxes [N] lie less than half inside ignored regions, with the toolkit's rounding."""
    keep_mask = np.ones(len(boxes.xyxy), bool)
    region_counts = np.array([len(image.ignored_regions) for image in annotations])
    if not region_counts.any():
        return keep_mask
    image_sizes = np.array([(image.width, image.height) for image in annotations], np.float64)
    all_regions = np.concatenate([image.ignored_regions for image in annotations], dtype=np.float64)
    all_regions = _round_to_pixels(all_regions, image_sizes.repeat(region_counts, 0))[0] - (1, 1, 0, 0)
    all_boxes, areas = _round_to_pixels(boxes.xyxy, image_sizes.take(boxes.image_indices, 0))
    offsets = boxes.image_indices.searchsorted(np.arange(len(annotations) + 1))
    region_offsets = np.append(0, region_counts.cumsum())
    for image_index in np.flatnonzero(region_counts).tolist():
        rows = slice(offsets[image_index], offsets[image_index + 1])
        regions = all_regions[region_offsets[image_index] : region_offsets[image_index + 1]]
        intersections, limits = compute_intersections(regions[:, None], all_boxes[rows]), areas[rows] / 2
        # The covered area lies between the maximum and the sum, so the union is rarely needed.
        covered_areas = intersections.max(0)
        if (is_undecided := (covered_areas < limits) & (intersections.sum(0) >= limits)).any():
            covered_areas[is_undecided] = _compute_covered_areas(all_boxes[rows][is_undecided], regions)
        keep_mask[rows] = covered_areas < limits
    return keep_mask


def _round_to_pixels(xyxy: np.ndarray, image_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return xyxy [N, 4], ending within `image_sizes` [N, 2], and the unclipped areas [N].

    The top-left corner and the size are rounded half up, to at least 1.
    """
    left, top, width, height = (
        np.maximum(np.floor(column + 0.5), 1) for column in (xyxy[:, 0], xyxy[:, 1], *compute_box_sizes(xyxy))
    )
    right, bottom = np.minimum(left + width, image_sizes[:, 0]), np.minimum(top + height, image_sizes[:, 1])
    return np.stack([left, top, right, bottom]).T, width * height


def _compute_covered_areas(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the area [N] of each box inside the union of `regions`, by coordinate compression."""
    x_edges, y_edges = np.unique(regions[:, 0::2]), np.unique(regions[:, 1::2])

    def intersect_cells(xyxy: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each box's overlap with each column [N, columns] and each row [N, rows] of the grid."""
        widths = np.minimum(xyxy[:, 2, None], x_edges[1:]) - np.maximum(xyxy[:, 0, None], x_edges[:-1])
        heights = np.minimum(xyxy[:, 3, None], y_edges[1:]) - np.maximum(xyxy[:, 1, None], y_edges[:-1])
        return widths.clip(min=0), heights.clip(min=0)

    (region_widths, region_heights), (widths, heights) = intersect_cells(regions), intersect_cells(boxes)
    is_covered = region_widths.T @ region_heights > 0
    return (widths @ is_covered * heights).sum(1)
