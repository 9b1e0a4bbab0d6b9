"""Non-maximum suppression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cv2
import numpy as np

from psyolo.ops.boxes_numpy import xyxy_to_xywh

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK_SIZE = 1024  # bounds the IoU matrices of `apply_batched_nms`


def apply_class_nms(boxes: np.ndarray, labels: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the ascending indices of the boxes that greedy NMS keeps within each of `labels` [N].

    `boxes` [N, 4] are xyxy and sorted by descending score.
    """
    xywh_boxes = xyxy_to_xywh(boxes.astype(np.float64))
    scores = np.arange(len(boxes), 0, -1, dtype=np.float32)
    keep_mask = np.zeros(len(boxes), bool)
    # One call per class: separating the classes by a coordinate offset would lose precision.
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        # OpenCV's NMS, because importing torchvision takes as long as inference on 60 images.
        keep = cv2.dnn.NMSBoxes(xywh_boxes[indices], scores[indices], 0, iou_threshold)  # type: ignore[arg-type]
        keep_mask[indices[keep]] = True
    return np.flatnonzero(keep_mask)


def apply_batched_nms(
    boxes: Tensor, labels: Tensor, valid: Tensor, iou_threshold: float, max_count: int
) -> Tensor:
    """Return a mask [B, N] of the first `max_count` boxes that `apply_class_nms` keeps in each image.

    `boxes` [B, N, 4] are sorted by descending score, and those that are `valid` [B, N] come first. All images
    are processed at once with tensor operations, for a GPU.
    """
    import torch  # exports run without it

    rows, keep = torch.cat([boxes, labels[..., None]], 2), torch.zeros_like(valid)
    for start in range(0, rows.shape[1], _BLOCK_SIZE):
        block, survivors = (tensor[:, start : start + _BLOCK_SIZE] for tensor in (rows, valid))
        if start:
            if not (survivors[:, 0] & (keep.sum(1) < max_count)).any():
                break
            is_kept, indices = keep[:, :start].byte().topk(min(max_count, start), sorted=False)
            overlaps = _find_overlaps(rows.take_along_dim(indices[..., None], 1), block, iou_threshold)
            survivors = survivors & ~(overlaps & is_kept.bool()[..., None]).any(1)
        # Greedy NMS is the fixed point of suppression by the earlier kept boxes (Cluster-NMS, Zheng et al.).
        overlaps, block_keep = _find_overlaps(block, block, iou_threshold).triu(1), survivors
        while not block_keep.equal(updated := survivors & ~(overlaps & block_keep[..., None]).any(1)):
            block_keep = updated
        keep[:, start : start + _BLOCK_SIZE] = block_keep
    return keep & (keep.cumsum(1) <= max_count)


def _find_overlaps(first: Tensor, second: Tensor, iou_threshold: float) -> Tensor:
    """Return which pairs [B, M, N] of rows (x1, y1, x2, y2, label) share a label and exceed the IoU."""
    a, b = first[:, :, None].unbind(3), second[:, None].unbind(3)
    width, height = ((a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).clamp_(min=0) for i in (0, 1))
    area_sum = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return (width * height > iou_threshold / (1 + iou_threshold) * area_sum) & (a[4] == b[4])
