"""From a backend's predictions to detections: top-k selection, NMS and rescaling.

Predictions are NumPy arrays or tensors. This module imports torch only for the latter.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psyolo.inference.config import NO_NMS_IOU, InferenceConfig
from psyolo.inference.preprocessing import Letterbox, compute_padded_size
from psyolo.ops.nms import apply_batched_nms, apply_class_nms
from psyolo.structures import Detections, Predictions

_MAX_CANDIDATES = 30_000
_MAX_UNCAPPED_DEVICE_CANDIDATES = 4096  # without `max_detections`, the IoU matrices grow with their number


def postprocess_predictions(
    predictions: Predictions,
    resized_shape: Sequence[int],
    original_sizes: Sequence[Sequence[int]],
    config: InferenceConfig,
) -> list[Detections]:
    """Return the detections of each image of `letterbox_images`, in its original pixels.

    `resized_shape` is the (height, width, ...) of the images before padding.
    `original_sizes` has the (width, height) of each image before resizing.
    """
    size = resized_shape[1], resized_shape[0]
    letterboxes = (
        Letterbox((width, height), size, compute_padded_size(size)) for width, height in original_sizes
    )
    return list(map(restore_boxes, select_detections(predictions, config), letterboxes))


def restore_boxes(detections: Detections, letterbox: Letterbox) -> Detections:
    """Convert the boxes from input pixels to the image's original pixels, and clip them to it."""
    (rows, columns), size = letterbox.region, letterbox.original_size
    scales = np.divide(size, letterbox.resized_size).tolist()
    boxes = (detections.boxes - [columns.start, rows.start] * 2) * (scales * 2)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])  # direct regression can invert a box
    return replace(detections, boxes=boxes.clip(0, [*size] * 2).astype(np.float32))


def select_detections(predictions: Predictions, config: InferenceConfig) -> list[Detections]:
    """Apply the score threshold, NMS and `max_detections`. Boxes stay in input pixels.

    With `multi_label`, a candidate is a pair of an anchor and a class. Otherwise it is an anchor with its
    best class, and suppresses boxes of any class. An `nms_iou` of NO_NMS_IOU skips NMS.
    """
    batch_size, anchor_count, num_classes = predictions.scores.shape
    max_k = anchor_count * (num_classes if config.multi_label else 1)
    uses_device = config.nms_iou != NO_NMS_IOU and is_gpu_batch(predictions)
    if config.max_detections is None:
        k = max_k = min(max_k, max(int((predictions.scores > config.min_score).sum((1, 2)).max()), 1))
        uses_device &= k <= _MAX_UNCAPPED_DEVICE_CANDIDATES
    elif config.nms_iou == NO_NMS_IOU:
        k = max_k = min(max_k, config.max_detections)
    else:
        max_k = min(max_k, max(_MAX_CANDIDATES, config.max_detections))
        # A box never suppresses one with a higher score, so NMS on the top k is exact once enough are kept.
        k = min(3 * config.max_detections, max_k)
    if uses_device:
        return select_detections_batched(predictions, max_k, config)
    results: dict[int, Detections] = {}
    while len(results) < batch_size:
        candidates = map(_copy_to_host, _select_candidates(predictions, k, config.multi_label))
        for index, (boxes, scores, labels) in enumerate(zip(*candidates, strict=True)):
            if index in results:
                continue
            count = np.count_nonzero(scores > config.min_score)
            groups = labels[:count] if config.multi_label else np.zeros(count, int)
            keep = np.arange(count)
            if config.nms_iou != NO_NMS_IOU:
                keep = apply_class_nms(boxes[:count], groups, config.nms_iou)[: config.max_detections]
            if len(keep) == config.max_detections or count < k or k == max_k:
                results[index] = Detections(boxes[keep], scores[keep], labels[keep])
        k = min(2 * k, max_k)
    return [results[index] for index in range(batch_size)]


def is_gpu_batch(predictions: Predictions) -> bool:
    """Return whether NMS should run on the device. For one image, the host has the lower latency."""
    return getattr(predictions.scores, "is_cuda", False) and len(predictions.scores) > 1


def select_detections_batched(predictions: Predictions, k: int, config: InferenceConfig) -> list[Detections]:
    """Do `select_detections` on the top `k` candidates, with NMS on the device of `predictions`."""
    import torch

    boxes, scores, labels = _select_candidates(predictions, k, config.multi_label)
    groups, max_count = labels if config.multi_label else torch.zeros_like(labels), config.max_detections or k
    keep = apply_batched_nms(boxes, groups, scores > config.min_score, config.nms_iou, max_count)
    kept = keep.nonzero(as_tuple=True)
    # One copy to the host, with the image index as the last column.
    rows = _copy_to_host(torch.column_stack([boxes[kept], scores[kept], labels[kept], kept[0]]))
    parts = np.split(rows, rows[:, 6].searchsorted(np.arange(1, len(keep))))
    return [Detections(part[:, :4].copy(), part[:, 4].copy(), part[:, 5].astype(np.int64)) for part in parts]


def _select_candidates(predictions: Predictions, k: int, multi_label: bool) -> tuple[Any, Any, Any]:
    """Return boxes [batch, k, 4], scores and labels [batch, k], by descending score."""
    boxes, class_scores = predictions
    batch_size, _, num_classes = class_scores.shape
    if multi_label:
        scores, indices = _find_top_k(class_scores.reshape(batch_size, -1), k)
        return _gather_anchors(boxes, indices // num_classes), scores, indices % num_classes
    scores, anchors = _find_top_k(_compute_best_scores(class_scores), k)
    return _gather_anchors(boxes, anchors), scores, _gather_anchors(class_scores, anchors).argmax(2)


def _compute_best_scores(class_scores: Any) -> Any:
    if isinstance(class_scores, np.ndarray):  # NumPy reduces a short last axis slowly
        return np.ascontiguousarray(class_scores.transpose(0, 2, 1)).max(1)
    return class_scores.amax(2)


def _find_top_k(scores: Any, k: int) -> tuple[Any, Any]:
    """Return the `k` highest of each row of `scores`, in descending order, and their indices."""
    if not isinstance(scores, np.ndarray):
        return scores.topk(k)
    indices = np.empty((len(scores), k), np.int64)
    for row, row_indices in zip(scores, indices, strict=True):
        # Ties are ordered by index, so that the result does not depend on `k`. NaN sorts last.
        candidates = np.flatnonzero(~(row < -np.partition(-row, k - 1)[k - 1]))
        row_indices[:] = candidates[(-row[candidates]).argsort(kind="stable")[:k]]
    return np.take_along_axis(scores, indices, 1), indices


def _gather_anchors(values: Any, anchors: Any) -> Any:
    """Index `values` [batch, anchors, columns] with `anchors` [batch, k]."""
    if isinstance(values, np.ndarray):
        return values[np.arange(len(values))[:, None], anchors]
    return values.take_along_dim(anchors[..., None], 1)


def _copy_to_host(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
