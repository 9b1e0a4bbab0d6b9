"""The alignment of overlapping photos, whose poses are off by meters. Points are complex: east + i north."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.geodesy import convert_to_cartesian, convert_to_offsets
from psyolo.inference.georeferencing.views import ImageFeatures, View

_FEATURE_IMAGE_SIZE, _FEATURE_COUNT = 1000, 2000
_MAX_DISTANCE_RATIO = 0.8  # of the best and second-best descriptor
_MIN_INLIER_COUNT = 10
_INLIER_THRESHOLD_FRACTION = 0.04  # of the camera height; it admits lens distortion and uneven ground
_MAX_SCALE_RATIO = 1.5
_RESIDUAL_NEIGHBOR_COUNT = 7
# The yaw is checked against photos at least this many meters away, so that GPS errors matter little.
_MIN_BASELINE, _YAW_NEIGHBOR_COUNT = 10, 4
_MIN_YAW_ERROR_DEGREES, _MIN_YAW_ERROR_METERS = 10, 5
_MIN_YAW_AGREEMENT = 0.95  # the length of the neighbors' mean direction
# Of an alignment by detections.
_MAX_SHIFT, _VOTE_RADIUS = 7, 0.7  # in meters
_ROTATION_DEGREES = (0, -2, 2, -4, 4, -6, 6, -8, 8)
_MIN_NEARBY_FRACTION = 0.4


class Alignment(NamedTuple):
    """Maps points of one view to another: a similarity, plus the residual of the nearest tie points."""

    factor: complex
    shift: complex
    source_points: np.ndarray
    target_points: np.ndarray

    def map_points(self, points: np.ndarray) -> np.ndarray:
        """Unlike a homography, this follows uneven ground and is stable far from the tie points."""
        residuals = self.target_points - (self.factor * self.source_points + self.shift)
        order = np.abs(points[:, None] - self.source_points).argsort(1)
        nearest = residuals[order[:, :_RESIDUAL_NEIGHBOR_COUNT]]
        return (
            self.factor * points + self.shift + np.median(nearest.real, 1) + 1j * np.median(nearest.imag, 1)
        )


def convert_to_points(positions: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return longitudes and latitudes [..., 2] as complex points [...], in meters from `origin`."""
    return convert_to_offsets(positions, origin) @ np.array([1, 1j])


def split_points(points: np.ndarray) -> np.ndarray:
    """Return complex `points` [...] as real coordinates [..., 2]."""
    return np.stack([points.real, points.imag], -1)


def extract_features(image: np.ndarray) -> ImageFeatures:
    """Return the SIFT features of an RGB `image`."""
    scale = min(_FEATURE_IMAGE_SIZE / max(image.shape), 1)
    size = np.ceil(np.multiply(image.shape[1::-1], scale)).astype(int)
    gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size.tolist(), interpolation=cv2.INTER_AREA)
    keypoints, descriptors = cv2.SIFT.create(_FEATURE_COUNT).detectAndCompute(gray, None)
    pixels = (np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.5) / size * image.shape[1::-1]
    return ImageFeatures(pixels, np.array(descriptors if keypoints else np.zeros((0, 128)), np.uint8))


def align_by_features(source: View, target: View, origin: np.ndarray) -> Alignment | None:
    """Return the alignment of two photos in meters from `origin`, or None if too few features match."""
    assert source.load_features and target.load_features and isinstance(source.georeference, CameraPose)
    source_pixels, target_pixels = match_features(source.load_features(), target.load_features())
    source_points = convert_to_points(source.georeference.locate_pixels(source_pixels), origin)
    target_points = convert_to_points(target.georeference.locate_pixels(target_pixels), origin)
    points = np.stack([source_points, target_points])[:, np.isfinite(source_points + target_points)]
    if points.shape[1] < _MIN_INLIER_COUNT:
        return None
    source_xy, target_xy = np.ascontiguousarray(split_points(points), np.float32)
    threshold = _INLIER_THRESHOLD_FRACTION * source.georeference.height
    matrix, inlier_mask = cv2.estimateAffinePartial2D(source_xy, target_xy, ransacReprojThreshold=threshold)
    if matrix is None or inlier_mask.sum() < _MIN_INLIER_COUNT:
        return None
    factor = complex(*matrix[:, 0])
    if not 1 / _MAX_SCALE_RATIO < abs(factor) < _MAX_SCALE_RATIO:
        return None
    return Alignment(factor, complex(*matrix[:, 2]), *points[:, inlier_mask.ravel() > 0])


def match_features(source: ImageFeatures, target: ImageFeatures) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [M, 2] in both images of the mutual nearest features that pass the ratio test."""
    if min(len(source.pixels), len(target.pixels)) < 2:
        return source.pixels[:0], target.pixels[:0]
    source_vectors, target_vectors = (
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
        for vectors in (source.descriptors.astype(np.float32), target.descriptors.astype(np.float32))
    )
    similarities = source_vectors @ target_vectors.T  # 1 - distance**2 / 2
    rows, columns = np.arange(len(similarities)), similarities.argmax(1)
    best = similarities[rows, columns]
    is_mutual = best == similarities.max(0)[columns]
    similarities[rows, columns] = -1
    is_match = is_mutual & (1 - best < _MAX_DISTANCE_RATIO**2 * (1 - similarities.max(1)))
    return source.pixels[is_match], target.pixels[columns[is_match]]


def align_by_detections(source_points: np.ndarray, target_points: np.ndarray) -> Alignment | None:
    """Return the small rotation and shift that make the most box centers coincide, preferring a short shift.

    Returns None if few boxes are near one another: in a narrow overlap, a wrong shift gets the most votes.
    """
    from scipy.spatial import KDTree

    source_tree, target_tree = KDTree(split_points(source_points)), KDTree(split_points(target_points))
    pairs = source_tree.sparse_distance_matrix(target_tree, _MAX_SHIFT, output_type="ndarray")
    nearby_fraction = max(len(set(pairs["i"])) / source_tree.n, len(set(pairs["j"])) / target_tree.n)
    if nearby_fraction < _MIN_NEARBY_FRACTION:
        return None
    sources, targets = source_points[pairs["i"]], target_points[pairs["j"]]
    candidates = []
    for factor in np.exp(1j * np.radians(_ROTATION_DEGREES)):
        shifts = targets - factor * sources
        tree = KDTree(split_points(shifts))
        vote_counts = tree.query_ball_point(tree.data, _VOTE_RADIUS, return_length=True)
        scores = vote_counts / (1 + np.abs(targets - sources) / (4 * _MAX_SHIFT))
        shift = shifts[scores.argmax()]
        is_inlier = np.abs(shifts - shift) <= _VOTE_RADIUS
        candidates.append((scores.max(), Alignment(factor, shift, sources[is_inlier], targets[is_inlier])))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def correct_yaws(photos: Sequence[View]) -> tuple[list[View], dict[str, float]]:
    """Return `photos` with large yaw errors corrected, and the corrections in degrees by file name.

    Matched features show in which direction a photo sees the ground below a neighboring camera, and the two
    GPS positions give the true direction. Photos without detections serve only as neighbors.
    """
    from scipy.spatial import KDTree

    poses = [photo.georeference for photo in photos if isinstance(photo.georeference, CameraPose)]
    tree = KDTree(convert_to_cartesian(np.reshape([pose.position for pose in poses], (-1, 2))))
    corrected_photos, corrections = list(photos), {}
    for index, (photo, pose) in enumerate(zip(photos, poses, strict=True)):
        if not len(photo.detections):
            continue
        distances, neighbors = tree.query(tree.data[index], 64, distance_upper_bound=2 * pose.height)
        rotations = []  # the angle of each is the yaw error, and its magnitude the squared baseline
        for neighbor in neighbors[(distances > _MIN_BASELINE) & np.isfinite(distances)][:_YAW_NEIGHBOR_COUNT]:
            if alignment := align_by_features(photo, photos[neighbor], pose.position):
                baseline = convert_to_points(poses[neighbor].position, pose.position)
                rotations.append((baseline - alignment.shift) / alignment.factor * np.conj(baseline))
        rotation, weight = complex(sum(rotations)), float(np.abs(rotations).sum())
        error = cmath.phase(rotation)
        if (
            abs(rotation) > _MIN_YAW_AGREEMENT * weight
            and abs(error) > math.radians(_MIN_YAW_ERROR_DEGREES)
            and abs(error) * math.sqrt(weight / len(rotations)) > _MIN_YAW_ERROR_METERS
        ):
            corrections[photo.file_name] = round(math.degrees(error), 1)
            corrected_photos[index] = replace(
                photo, georeference=replace(pose, yaw=pose.yaw + math.degrees(error))
            )
    return corrected_photos, corrections
