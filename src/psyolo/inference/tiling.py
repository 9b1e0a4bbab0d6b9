"""Tiled inference: overlapping windows, and the merging of their detections."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from psyolo.errors import UserError
from psyolo.ops.boxes_numpy import compute_iou
from psyolo.structures import Detections

MAX_TILES = 1_000_000
_EDGE_MARGIN_FRACTION = 0.005  # of the tile size; a box this close to a tile's edge counts as truncated
_MERGE_IOU_THRESHOLD = 0.5


def compute_tile_windows(width: int, height: int, tile_size: int, overlap: float) -> np.ndarray:
    """Return xyxy windows [window_count, 4]: the whole image, then evenly spaced tiles if it exceeds one.

    Sizes are in pixels. `overlap` is the minimum overlap of adjacent tiles, as a fraction of `tile_size`.
    """

    def compute_intervals(length: int) -> list[tuple[int, int]]:
        last_start, max_stride = max(length - tile_size, 0), int(tile_size * (1 - overlap))
        starts = np.linspace(0, last_start, math.ceil(last_start / max_stride) + 1).round().astype(int)
        return [(start, min(start + tile_size, length)) for start in starts.tolist()]

    columns, rows = compute_intervals(width), compute_intervals(height)
    if len(columns) * len(rows) > MAX_TILES:
        raise UserError(f"A {width}x{height} image needs more than {MAX_TILES:,} tiles. Increase `tile`.")
    tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return np.array([(0, 0, width, height), *(tiles if len(tiles) > 1 else ())])


def merge_tile_detections(
    window_detections: Sequence[Detections], windows: np.ndarray, multi_label: bool = True
) -> Detections:
    """Return one detection per object, in image pixels and by descending score.

    `window_detections[i]` is relative to `windows[i]`, from compute_tile_windows. Two boxes are merged if
    they match within the intersection of their windows and, with `multi_label`, have one class. An object has
    at most one box per window, so adjacent objects that one window separates stay separate. The time is
    linear in the number of windows.
    """
    if len(windows) == 1:
        return window_detections[0]
    window_indices = np.repeat(np.arange(len(windows)), [len(part.scores) for part in window_detections])
    boxes, scores, labels = (
        np.concatenate([getattr(part, name) for part in window_detections])
        for name in ("boxes", "scores", "labels")
    )
    boxes = boxes.astype(np.float64) + np.tile(windows[window_indices, :2], 2)

    # Drop a truncated box if it lies in the interior of another tile. Image borders truncate nothing.
    margin = _EDGE_MARGIN_FRACTION * (windows[1, 2:] - windows[1, :2]).max() + 1
    interiors = windows + np.where(windows == windows[0], 0, [margin, margin, -margin, -margin])
    is_truncated = ~_is_contained(boxes, interiors[window_indices])
    keep_mask = ~(is_truncated & _is_in_any_tile(boxes, interiors[1:]))
    boxes, scores, labels, window_indices, is_truncated = (
        column[keep_mask] for column in (boxes, scores, labels, window_indices, is_truncated)
    )

    # A cluster's box is its highest-scoring complete box, or else the enclosing box of its truncated ones.
    groups = labels if multi_label else np.zeros_like(labels)
    cluster_ids = cluster_boxes(window_indices, _match_boxes(boxes, scores, groups, window_indices, windows))
    order = np.lexsort((-scores, is_truncated, cluster_ids))
    offsets = np.flatnonzero(np.diff(cluster_ids[order], prepend=-1))
    best_indices, sorted_boxes = order[offsets], boxes[order]
    top_left = np.minimum.reduceat(sorted_boxes[:, :2], offsets)
    enclosing_boxes = np.hstack([top_left, np.maximum.reduceat(sorted_boxes[:, 2:], offsets)])
    boxes = np.where(is_truncated[best_indices, None], enclosing_boxes, boxes[best_indices])
    scores = np.maximum.reduceat(scores[order], offsets)
    order = (-scores).argsort(kind="stable")
    return Detections(boxes[order].astype(np.float32), scores[order], labels[best_indices][order])


def _is_contained(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return ((boxes[:, :2] >= regions[..., :2]) & (boxes[:, 2:] <= regions[..., 2:])).all(1)


def _get_intervals(tiles: np.ndarray, axis: int) -> np.ndarray:
    """Return the sorted starts and ends [2, count] of the grid's columns (`axis` 0) or rows (1)."""
    return np.unique(tiles[:, axis::2], axis=0).T


def _is_in_any_tile(boxes: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return whether each box is within both a column and a row of the grid of `tiles`."""
    is_contained = np.ones(len(boxes), bool)
    for axis in range(2):
        starts, ends = _get_intervals(tiles, axis)
        indices = starts.searchsorted(boxes[:, axis], "right") - 1
        is_contained &= (indices >= 0) & (boxes[:, axis + 2] <= ends[indices])
    return is_contained


def _match_boxes(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, window_indices: np.ndarray, windows: np.ndarray
) -> list[list[int]]:
    """Return the index pairs of matching boxes, by descending product of IoU and geometric mean score."""
    offsets = window_indices.searchsorted(np.arange(len(windows) + 1))

    def clip_window_boxes(window_index: int, region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a window's boxes that intersect `region`, and those intersections."""
        start, end = offsets[window_index : window_index + 2]
        clipped_boxes = boxes[start:end].clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
        rows = np.flatnonzero((clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1))
        return start + rows, clipped_boxes[rows]

    pairs, affinities = [np.zeros((0, 2), np.int64)], [np.zeros(0)]
    for window_a, window_b in _iterate_overlapping_windows(windows):
        if offsets[window_a] == offsets[window_a + 1] or offsets[window_b] == offsets[window_b + 1]:
            continue
        both = windows[[window_a, window_b]]
        intersection = np.hstack([both[:, :2].max(0), both[:, 2:].min(0)])
        indices_a, boxes_a = clip_window_boxes(window_a, intersection)
        indices_b, boxes_b = clip_window_boxes(window_b, intersection)
        overlaps_in_x = (boxes_a[:, None, 0] < boxes_b[:, 2]) & (boxes_a[:, None, 2] > boxes_b[:, 0])
        rows_a, rows_b = np.nonzero(overlaps_in_x & (labels[indices_a, None] == labels[indices_b]))
        iou = compute_iou(boxes_a[rows_a], boxes_b[rows_b])
        is_match = iou > _MERGE_IOU_THRESHOLD
        pairs.append(np.column_stack([indices_a[rows_a], indices_b[rows_b]])[is_match])
        affinities.append(iou[is_match] * np.sqrt(scores[pairs[-1]].prod(1)))
    return np.concatenate(pairs)[(-np.concatenate(affinities)).argsort(kind="stable")].tolist()


def _iterate_overlapping_windows(windows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the ascending indices of each pair of overlapping windows, in ascending order."""
    yield from ((0, index) for index in range(1, len(windows)))
    column_ranges, row_ranges = (
        list(map(range, ends.searchsorted(starts, "right"), starts.searchsorted(ends)))
        for starts, ends in (_get_intervals(windows[1:], axis) for axis in range(2))
    )
    for index, (rows, columns) in enumerate(itertools.product(row_ranges, column_ranges), 1):
        neighbors = (1 + row * len(column_ranges) + column for row in rows for column in columns)
        yield from ((index, neighbor) for neighbor in neighbors if neighbor > index)


def cluster_boxes(view_indices: np.ndarray, pairs: Iterable[Sequence[int]]) -> np.ndarray:
    """Return each box's cluster ID by union-find, skipping a pair whose clusters have a view in common.

    A view is a window or a photo. `pairs` holds box indices, with the best match first.
    """
    parents, views = list(range(len(view_indices))), view_indices.tolist()
    cluster_views: dict[int, set[int]] = {}  # of the clusters with several boxes

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]  # path halving
        return index

    for pair in pairs:
        root_a, root_b = map(find_root, pair)
        views_a, views_b = (cluster_views.get(root) or {views[root]} for root in (root_a, root_b))
        if views_a.isdisjoint(views_b):
            parents[root_b], cluster_views[root_a] = root_a, views_a | views_b
            cluster_views.pop(root_b, None)
    return np.array(list(map(find_root, range(len(parents)))), np.int64)
