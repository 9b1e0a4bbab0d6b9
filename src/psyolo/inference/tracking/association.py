"""Association of detections into tracks, with a constant-velocity Kalman filter per track.

Low-score boxes continue tracks but start none, as in ByteTrack, and tracks follow the camera's motion, as in
BoT-SORT. The cost is a likelihood of center and size instead of IoU, which is zero for a small, fast object.
"""

import numpy as np

from psyolo.inference.tracking.camera_motion import CameraMotion, transform_points
from psyolo.structures import Detections

NO_TRACK = -1
MAX_LOST_SECONDS = 2.0  # a track ends after this time without a box
_MAX_TENTATIVE_MISSES = 2  # in frames, for a track that has no ID yet
_MIN_HITS = 3  # boxes before a track gets its ID; the third confirms the velocity of the first two
# Standard deviations, in units of an object's size: the square root of its area, plus _SIZE_OFFSET pixels.
_SIZE_OFFSET = 5.0
_MEASUREMENT_STD = 0.15
_ACCELERATION_STD = 1.5  # the change of velocity within one second, in sizes per second
_INITIAL_SPEED_STD = 0.6  # per frame
_UNKNOWN_MOTION_STD = 0.15  # per frame whose camera motion is unknown
_LOG_SIZE_STD = 0.2
_GATE_STDS = 4.0
_MAX_GATE, _MAX_LOW_SCORE_GATE = 3.0, 0.6  # the largest distance from the predicted center, in sizes
_CLASS_CHANGE_COST, _SCORE_WEIGHT, _MAX_COST = 1.0, 2.0, 10.0
_SIZE_MOMENTUM = 0.7

_TRACK_DTYPE = np.dtype(
    [
        ("id", np.int64),  # NO_TRACK while tentative
        ("label", np.int64),
        ("hit_count", np.int64),
        ("miss_count", np.int64),  # consecutive
        ("lost_seconds", np.float64),
        ("center", np.float64, 2),
        ("velocity", np.float64, 2),  # relative to the ground, in pixels per second
        ("extent", np.float64, 2),  # width and height
        # Both axes have the same noise, so they share one 2×2 covariance.
        ("center_variance", np.float64),
        ("covariance", np.float64),
        ("velocity_variance", np.float64),
    ]
)


class TrackAssociator:
    """Assigns track IDs, from 1, to the detections of consecutive frames of one sequence."""

    def __init__(self, start_score: float, fps: float) -> None:
        self.start_score, self.fps = start_score, fps
        self._tracks, self._next_id = np.zeros(0, _TRACK_DTYPE), 1

    def get_active_ids(self) -> np.ndarray:
        """Return the IDs that a later frame can still continue."""
        return self._tracks["id"][self._tracks["id"] != NO_TRACK]

    def assign_ids(self, detections: Detections, motion: CameraMotion, elapsed_seconds: float) -> np.ndarray:
        """Return the track ID [N] of each detection, or NO_TRACK. Boxes above `start_score` start tracks."""
        tracks = self._tracks
        # One frame interval is exempt, so that tracks survive in a time lapse.
        is_expired = tracks["lost_seconds"] + elapsed_seconds > MAX_LOST_SECONDS + 1.5 / self.fps
        tracks = tracks[~(is_expired | motion.is_cut)]
        _predict_tracks(tracks, motion, elapsed_seconds)

        observations = self._create_tracks(detections)
        is_confident = detections.scores > self.start_score
        track_indices, box_indices = _match_boxes(tracks, observations, detections.scores, is_confident)
        tracks[track_indices] = _correct_tracks(tracks[track_indices], observations[box_indices])

        new_indices = np.setdiff1d(np.flatnonzero(is_confident), box_indices, assume_unique=True)
        track_indices = np.concatenate([track_indices, len(tracks) + np.arange(len(new_indices))])
        box_indices = np.concatenate([box_indices, new_indices])
        tracks = np.concatenate([tracks, observations[new_indices]])

        is_confirmed = (tracks["hit_count"][track_indices] >= _MIN_HITS) | motion.is_cut
        is_confirmed &= (tracks["id"][track_indices] == NO_TRACK) & is_confident[box_indices]
        new_ids = self._next_id + np.arange(is_confirmed.sum())
        tracks["id"][track_indices[is_confirmed]] = new_ids
        self._next_id += len(new_ids)

        track_ids = np.full(len(observations), NO_TRACK, np.int64)
        track_ids[box_indices] = tracks["id"][track_indices]
        self._tracks = tracks[(tracks["id"] != NO_TRACK) | (tracks["miss_count"] <= _MAX_TENTATIVE_MISSES)]
        return track_ids

    def _create_tracks(self, detections: Detections) -> np.ndarray:
        """Return a tentative track for each detection."""
        boxes, tracks = detections.boxes, np.zeros(len(detections.boxes), _TRACK_DTYPE)
        tracks["id"], tracks["label"], tracks["hit_count"] = NO_TRACK, detections.labels, 1
        tracks["center"], tracks["extent"] = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        sizes = _compute_sizes(tracks)
        tracks["center_variance"] = (_MEASUREMENT_STD * sizes) ** 2
        tracks["velocity_variance"] = (_INITIAL_SPEED_STD * self.fps * sizes) ** 2
        return tracks


def _compute_sizes(tracks: np.ndarray) -> np.ndarray:
    return np.sqrt(tracks["extent"][:, 0] * tracks["extent"][:, 1]) + _SIZE_OFFSET


def _predict_tracks(tracks: np.ndarray, motion: CameraMotion, seconds: float) -> None:
    """Advance `tracks` in place by `seconds`, and move them into the pixels of the current frame."""
    # A lost track whose velocity is within its noise stays in place: extrapolated noise would lose it.
    is_stationary = (tracks["velocity"] ** 2).sum(1) < 4 * tracks["velocity_variance"]
    tracks["velocity"][is_stationary & (tracks["miss_count"] > 0)] = 0
    tracks["center"] = transform_points(tracks["center"] + seconds * tracks["velocity"], motion.matrix)
    tracks["velocity"] = tracks["velocity"] @ motion.matrix[:, :2].T
    tracks["extent"] *= np.hypot(*motion.matrix[0, :2])
    sizes = _compute_sizes(tracks)
    noise, velocity_variance = (_ACCELERATION_STD * sizes) ** 2 * seconds, tracks["velocity_variance"]
    tracks["center_variance"] += 2 * seconds * tracks["covariance"] + seconds**2 * (
        velocity_variance + noise / 3
    )
    tracks["covariance"] += seconds * (velocity_variance + noise / 2)
    tracks["velocity_variance"] += noise
    if not motion.is_known:
        tracks["center_variance"] += (_UNKNOWN_MOTION_STD * sizes) ** 2
    tracks["miss_count"] += 1
    tracks["lost_seconds"] += seconds


def _correct_tracks(tracks: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """Apply the Kalman update to `tracks` in place, with one observation each, and return them."""
    innovations = observations["center"] - tracks["center"]
    variances = tracks["center_variance"] + observations["center_variance"]
    center_gains, velocity_gains = tracks["center_variance"] / variances, tracks["covariance"] / variances
    tracks["center"] += center_gains[:, None] * innovations
    tracks["velocity"] += velocity_gains[:, None] * innovations
    tracks["velocity_variance"] -= velocity_gains * tracks["covariance"]
    tracks["covariance"] *= 1 - center_gains
    tracks["center_variance"] *= 1 - center_gains
    tracks["extent"] = _SIZE_MOMENTUM * tracks["extent"] + (1 - _SIZE_MOMENTUM) * observations["extent"]
    tracks["label"], tracks["miss_count"], tracks["lost_seconds"] = observations["label"], 0, 0
    tracks["hit_count"] += 1
    return tracks


def _match_boxes(
    tracks: np.ndarray, observations: np.ndarray, scores: np.ndarray, is_confident: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of matched tracks and of their observations."""
    sizes = _compute_sizes(tracks)
    variances = tracks["center_variance"] + (_MEASUREMENT_STD * sizes) ** 2
    radii = np.minimum(_GATE_STDS * np.sqrt(variances), _MAX_GATE * sizes)
    rows, columns, distances = find_nearby_pairs(tracks["center"], radii, observations["center"])
    log_ratios = np.log(
        (tracks["extent"][rows] + _SIZE_OFFSET) / (observations["extent"][columns] + _SIZE_OFFSET)
    )
    costs = (
        distances**2 / (2 * variances[rows]) + np.log(variances / (_MEASUREMENT_STD * sizes) ** 2)[rows] / 2
    )
    costs += (log_ratios**2).sum(1) / (2 * _LOG_SIZE_STD**2) - _SCORE_WEIGHT * np.log(scores[columns])
    costs += _CLASS_CHANGE_COST * (tracks["label"][rows] != observations["label"][columns])
    is_allowed = (costs < _MAX_COST) & (
        is_confident[columns] | (distances < _MAX_LOW_SCORE_GATE * sizes[rows])
    )
    return match_greedily(rows[is_allowed], columns[is_allowed], costs[is_allowed])


def find_nearby_pairs(
    centers: np.ndarray, radii: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the center index, point index and distance of each pair within the center's radius."""
    order = points[:, 0].argsort()
    starts, stops = points[order, 0].searchsorted([centers[:, 0] - radii, centers[:, 0] + radii])
    counts = stops - starts
    rows = np.repeat(np.arange(len(centers)), counts)
    columns = order[np.arange(len(rows)) + np.repeat(stops - counts.cumsum(), counts)]
    distances = np.hypot(*(centers[rows] - points[columns]).T)
    is_near = distances < radii[rows]
    return rows[is_near], columns[is_near], distances[is_near]


def match_greedily(rows: np.ndarray, columns: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of `rows` and `columns` that are chosen by ascending cost, each index at most once."""
    order, matches, used_columns = costs.argsort(kind="stable"), {}, set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matches and column not in used_columns:
            matches[row] = column
            used_columns.add(column)
    return np.array(list(matches), np.int64), np.array(list(matches.values()), np.int64)
