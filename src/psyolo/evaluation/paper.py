"""The protocol that most papers report, that of Ultralytics 8.3. It extrapolates precision to recall 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psyolo.evaluation import curves, matching
from psyolo.evaluation.curves import RECALL_STEPS, MatchResult, compute_valid_mean
from psyolo.evaluation.matching import IOU_50_INDEX, IOU_75_INDEX, IOU_THRESHOLDS, EvaluationIndex
from psyolo.ops.boxes_numpy import compute_iou
from psyolo.ops.ragged import compute_group_ranks

MAX_DETECTIONS = 300
CONFIDENCES = np.linspace(0, 1, 1000)
_SMOOTHING_WINDOW = 101


def score_split(index: EvaluationIndex, class_names: Sequence[str]) -> dict[str, Any]:
    """Return AP, and the precision and recall at the confidence of maximum F1, as fractions of 1."""
    ap, precision, recall = compute_tables(index)
    has_objects = ~np.isnan(ap[0])
    best_index = _find_best_confidence_index(precision[has_objects], recall[has_objects])
    precision, recall = np.where(has_objects, [precision[:, best_index], recall[:, best_index]], np.nan)
    object_images = index.ground_truth.image_indices[~index.is_crowd]
    return {
        "P": compute_valid_mean(precision),
        "R": compute_valid_mean(recall),
        "AP": compute_valid_mean(ap),
        "AP50": compute_valid_mean(ap[IOU_50_INDEX]),
        "AP75": compute_valid_mean(ap[IOU_75_INDEX]),
        "per_class_AP": curves.compute_per_class_means(ap, class_names),
        "per_class_AP50": curves.compute_per_class_means(ap[IOU_50_INDEX], class_names),
        "per_class_P": curves.compute_per_class_means(precision, class_names),
        "per_class_R": curves.compute_per_class_means(recall, class_names),
        "max_detections": MAX_DETECTIONS,
        "recall_lost_to_cap": curves.compute_truncated_fraction(object_images, MAX_DETECTIONS),
    }


def match_top_detections(index: EvaluationIndex) -> MatchResult:
    """Match each image's best MAX_DETECTIONS detections, without crowds and with float32 IoU."""
    image_indices, is_crowd = index.input_detections.image_indices, index.is_crowd
    keep_mask = np.zeros(len(image_indices), bool)
    keep_mask[index.score_order] = compute_group_ranks(image_indices[index.score_order]) < MAX_DETECTIONS
    keep_mask, pairs = keep_mask[index.input_indices], index.candidates
    pairs = pairs[keep_mask[pairs.detection_indices] & ~is_crowd[pairs.object_indices]]
    boxes = index.sorted_detections.xyxy[pairs.detection_indices].astype(np.float32)
    object_boxes = index.ground_truth.xyxy[pairs.object_indices].astype(np.float32)
    pairs = replace(pairs, iou=compute_iou(boxes, object_boxes))
    matches = [
        matching.match_detections(pairs, threshold, is_crowd, is_crowd, allow_rematch=False)
        for threshold in IOU_THRESHOLDS.astype(np.float32)
    ]
    return MatchResult(matches, keep_mask, is_crowd)


def compute_tables(index: EvaluationIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the AP [thresholds, num_classes], and precision and recall [num_classes, CONFIDENCES].

    Precision and recall are at IoU 0.5. The AP of a class without objects is NaN.
    """
    result = match_top_detections(index)
    is_true = np.zeros(len(index.scores), bool)
    is_true[result.matches[IOU_50_INDEX].detection_indices] = True
    class_curves = zip(*curves.iterate_precision_curves(index, result), strict=True)
    object_counts = index.count_objects_by_class(~index.is_crowd)
    ap = np.tile(np.where(object_counts > 0, 0.0, np.nan), (len(IOU_THRESHOLDS), 1))
    precision, recall = np.zeros((2, index.num_classes, len(CONFIDENCES)))
    counted_indices = np.flatnonzero(result.is_counted)
    class_slices = index.compute_class_slices(counted_indices)
    for label, (rows, envelopes) in enumerate(zip(class_slices, class_curves, strict=True)):
        indices = counted_indices[rows]
        if object_counts[label] == 0 or len(indices) == 0:
            continue
        ap[:, label] = _integrate_curves(envelopes, len(indices), object_counts[label])
        true_counts, scores = is_true[indices].cumsum(), index.scores[indices]
        ranks = np.arange(1, len(indices) + 1)
        precision[label] = np.interp(-CONFIDENCES, -scores, true_counts / ranks, left=1)
        recall[label] = np.interp(-CONFIDENCES, -scores, true_counts / object_counts[label], left=0)
    return ap, precision, recall


def compute_f1(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """Return the elementwise F1 score, which is 0 where `precision` and `recall` are both 0."""
    return 2 * precision * recall / (precision + recall + 1e-16)


def _integrate_curves(
    envelopes: Sequence[np.ndarray], detection_count: int, object_count: int
) -> list[float]:
    """Return the AP of each of one class's `envelopes`, its interpolated precision at each true positive.

    A curve is extended linearly from its last detection to precision 0 at recall 1.
    """
    steps = np.searchsorted(np.arange(1, object_count + 1) / object_count, RECALL_STEPS, "right")
    ap = []
    for envelope in envelopes:
        true_count = len(envelope)
        precision = np.interp(RECALL_STEPS, [true_count / object_count, 1], [true_count / detection_count, 0])
        precision[steps < true_count] = envelope[steps[steps < true_count]]
        ap.append(float(np.trapezoid(precision, RECALL_STEPS)))
    return ap


def _find_best_confidence_index(precision: np.ndarray, recall: np.ndarray) -> int:
    """Return the index into CONFIDENCES of the maximum smoothed mean F1 of curves [classes, CONFIDENCES]."""
    mean_f1 = compute_f1(precision, recall).sum(0) / max(len(recall), 1)
    kernel = np.full(_SMOOTHING_WINDOW, 1 / _SMOOTHING_WINDOW)
    return int(np.convolve(np.pad(mean_f1, _SMOOTHING_WINDOW // 2, "edge"), kernel, "valid").argmax())
