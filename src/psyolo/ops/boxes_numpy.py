"""Box areas, IoU and conversions on NumPy arrays."""

import numpy as np


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas [...] of xyxy `boxes` [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_sizes(boxes: np.ndarray) -> list[np.ndarray]:
    """Return the widths and heights [N] of xyxy `boxes`, rounded to nine decimals as in a file."""
    return [(boxes[:, axis + 2] - boxes[:, axis]).round(9) for axis in (0, 1)]


def compute_intersections(boxes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the elementwise intersection areas [...] of two xyxy arrays [..., 4] that broadcast."""
    # NumPy is several times faster on single columns than on slices of two.
    widths = np.minimum(boxes[..., 2], targets[..., 2]) - np.maximum(boxes[..., 0], targets[..., 0])
    heights = np.minimum(boxes[..., 3], targets[..., 3]) - np.maximum(boxes[..., 1], targets[..., 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def compute_iou(boxes: np.ndarray, targets: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Return the elementwise IoU [...] of two xyxy arrays [..., 4] that broadcast against each other.

    Where `is_crowd` is true, the denominator is the area of `boxes` instead of the union, as in COCO.
    """
    intersection, areas = compute_intersections(boxes, targets), compute_areas(boxes)
    union = np.where(is_crowd, areas, areas + compute_areas(targets) - intersection)
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


def xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Convert `boxes` [N, 4] from left, top, width and height to corners."""
    left, top, width, height = boxes.T
    return np.stack([left, top, left + width, top + height], 1)


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Invert `xywh_to_xyxy`. Sizes are rounded to nine decimals, so values read from a file round-trip."""
    return np.stack([boxes[:, 0], boxes[:, 1], *compute_box_sizes(boxes)], 1)
