"""Finding the boxes of overlapping photos, or of overlapping rasters, that show one object."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from psyolo.inference.georeferencing.alignment import (
    align_by_detections,
    align_by_features,
    convert_to_points,
    split_points,
)
from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.geodesy import convert_to_cartesian
from psyolo.inference.georeferencing.views import View
from psyolo.inference.tiling import cluster_boxes

# Limits per view, which keep the time linear in the number of views.
_MAX_CANDIDATE_COUNT, _MAX_NEIGHBOR_COUNT = 128, 16
_MAX_POSE_ERROR, _MAX_POSE_ERROR_FRACTION = 5, 0.25  # in meters, plus this fraction of the camera height
_MIN_PHOTO_TOLERANCE = 1  # in meters: the parallax of a person or a car roof
_TOLERANCE, _TRUNCATED_TOLERANCE = 0.4, 0.5  # of the offset of two centers, as a fraction of the box size
_MAX_SIZE_RATIO = 2


class Clusters(NamedTuple):
    ids: np.ndarray  # of each box of each view, concatenated
    pair_count: int  # of views whose boxes were compared
    unaligned_pair_count: int  # of these, the pairs of photos with too few matching image features


def cluster_views(views: Sequence[View]) -> Clusters:
    """Group the boxes of `views` by object, with at most one box per view. Each view must have a box."""
    box_counts = [len(view.detections) for view in views]
    offsets, view_pairs = np.cumsum([0, *box_counts]), sorted(set(_iterate_view_pairs(views)))
    box_pairs, costs, unaligned_pair_count = [np.zeros((0, 2), np.int64)], [np.zeros(0)], 0
    for source_index, target_index in tqdm(view_pairs, "Matching", unit="pair", leave=False, disable=None):
        source, target = views[source_index], views[target_index]
        origin = source.corners[0, 0]
        source_corners, target_corners = (
            convert_to_points(view.corners, origin) for view in (source, target)
        )
        is_unaligned = False
        if isinstance(source.georeference, CameraPose):
            centers, alignment = source_corners.mean(1), align_by_features(source, target, origin)
            is_unaligned = alignment is None
            if not (alignment := alignment or align_by_detections(centers, target_corners.mean(1))):
                continue
            source_corners += (alignment.map_points(centers) - centers)[:, None]
        pairs, pair_costs = _match_boxes(source, target, source_corners, target_corners)
        box_pairs.append(pairs + offsets[[source_index, target_index]])
        costs.append(pair_costs + 2 * is_unaligned)  # after all matches that image features support
        unaligned_pair_count += is_unaligned
    sorted_pairs = np.concatenate(box_pairs)[np.concatenate(costs).argsort(kind="stable")]
    view_indices = np.repeat(np.arange(len(views)), box_counts)
    return Clusters(cluster_boxes(view_indices, sorted_pairs), len(costs) - 1, unaligned_pair_count)


def _iterate_view_pairs(views: Sequence[View]) -> Iterator[tuple[int, int]]:
    """Yield the ascending indices of views of one type with boxes within the pose error of each other."""
    from scipy.spatial import KDTree

    for is_photo in (True, False):
        indices = [index for index, view in enumerate(views) if is_photo == (view.load_features is not None)]
        if len(indices) < 2:
            continue
        trees = [KDTree(convert_to_cartesian(views[index].corners).mean(1)) for index in indices]
        view_tree = KDTree([(tree.mins + tree.maxes) / 2 for tree in trees])
        for row, (index, tree) in enumerate(zip(indices, trees, strict=True)):
            pose = views[index].georeference
            height = pose.height if isinstance(pose, CameraPose) else 0
            max_error = _MAX_POSE_ERROR + _MAX_POSE_ERROR_FRACTION * height
            # The view with the wider spread of boxes finds the other.
            center, radius = view_tree.data[row], np.linalg.norm(tree.maxes - tree.mins) + max_error
            candidates = np.setdiff1d(view_tree.query_ball_point(center, radius), row)
            candidates = candidates[np.linalg.norm(view_tree.data[candidates] - center, axis=1).argsort()]
            neighbors = [
                indices[candidate]
                for candidate in _sample_neighbors(candidates.tolist(), _MAX_CANDIDATE_COUNT)
                if tree.count_neighbors(trees[candidate], max_error)
            ]
            for neighbor in _sample_neighbors(neighbors, _MAX_NEIGHBOR_COUNT):
                yield min(index, neighbor), max(index, neighbor)


def _sample_neighbors(neighbors: list[int], max_count: int) -> list[int]:
    """Keep the nearest of the sorted `neighbors`, and a spread of the others that links groups of views."""
    nearest, others = neighbors[: max_count // 2], neighbors[max_count // 2 :]
    return nearest + others[:: max(-(-len(others) // (max_count // 2)), 1)]


def _match_boxes(
    source: View, target: View, source_corners: np.ndarray, target_corners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs [M, 2] and costs [M] of matching boxes, given their aligned corners [N, 4]."""
    from scipy.spatial import KDTree

    source_centers, target_centers = source_corners.mean(1), target_corners.mean(1)
    neighbor_count = min(len(target_centers), 4)
    tree = KDTree(split_points(target_centers))
    columns = tree.query(split_points(source_centers), neighbor_count)[1].ravel()
    rows = np.repeat(np.arange(len(source_centers)), neighbor_count)
    sizes = np.stack([_compute_sizes(source_corners)[rows], _compute_sizes(target_corners)[columns]])
    is_truncated = source.is_truncated[rows] | target.is_truncated[columns]
    is_same_class = source.detections.labels[rows] == target.detections.labels[columns]

    # The offset of the centers is measured along both sides of the larger box, relative to their lengths.
    larger_corners = np.where((sizes[0] > sizes[1])[:, None], source_corners[rows], target_corners[columns])
    sides = larger_corners[:, [1, 3]] - larger_corners[:, :1]
    offsets = (source_centers[rows] - target_centers[columns])[:, None] * np.exp(-1j * np.angle(sides))
    min_tolerance = _MIN_PHOTO_TOLERANCE if isinstance(source.georeference, CameraPose) else 0
    tolerances = np.where(is_truncated, _TRUNCATED_TOLERANCE, _TOLERANCE)[:, None] * np.abs(sides)
    tolerances = np.maximum(tolerances, min_tolerance * is_same_class[:, None] + 1e-6)
    distances = np.linalg.norm(offsets.real / tolerances, axis=1)
    has_similar_size = sizes.max(0) < _MAX_SIZE_RATIO * sizes.min(0)
    is_match = (distances < 1) & (has_similar_size | (is_truncated & is_same_class))
    # Confident, complete boxes of one class are joined first, so that weak duplicates do not split an object.
    scores = np.sqrt(source.detections.scores[rows] * target.detections.scores[columns])
    costs = (distances / 2 + (1 - scores) + (is_truncated | ~is_same_class) / 4)[is_match]
    return np.c_[rows, columns][is_match], costs


def _compute_sizes(corners: np.ndarray) -> np.ndarray:
    """Return the square root of each quadrilateral's area, from the cross product of its diagonals."""
    return np.sqrt(
        np.abs(((corners[:, 2] - corners[:, 0]) * np.conj(corners[:, 3] - corners[:, 1])).imag) / 2
    )
