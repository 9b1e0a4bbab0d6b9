import numpy as np
import pytest

from psyolo.inference.tracking.association import TrackAssociator, find_nearby_pairs, match_greedily
from psyolo.inference.tracking.camera_motion import CameraMotion
from tests.support.factories import make_detections


def track_centers(centers_by_frame, scores=None, times=None, size=8):
    """Return the IDs by frame of square boxes under a static camera. `scores` has one value per frame."""
    associator, ids = TrackAssociator(0.3, 30), []
    times = np.arange(len(centers_by_frame)) / 30 if times is None else times
    for index, (centers, seconds) in enumerate(zip(centers_by_frame, np.diff(times, prepend=0), strict=True)):
        centers = np.reshape(centers, (-1, 2))
        boxes = np.hstack([centers - size / 2, centers + size / 2])
        detections = make_detections(
            boxes, [scores[index] if scores else 0.9] * len(boxes), [index % 2] * len(boxes)
        )
        ids.append(
            associator.assign_ids(detections, CameraMotion(np.eye(2, 3), is_cut=index == 0), seconds).tolist()
        )
    return ids


@pytest.mark.parametrize("size", [5, 20])
def test_boxes_without_overlap_between_frames_keep_ids_despite_class_flicker(size):
    centers = [[(1.5 * size * i, 0), (size * (30 - 1.5 * i), 2 * size)] for i in range(20)]
    assert track_centers(centers, size=size) == [[1, 2]] * 20


def test_turning_object_with_jitter_keeps_id():
    angles = np.arange(200) / 30  # a circle of 5 sizes, at 5 sizes per second
    centers = 40 * np.column_stack([np.cos(angles), np.sin(angles)])
    assert track_centers(centers + np.random.default_rng(0).normal(0, 0.7, (200, 2))) == [[1]] * 200


def test_crossing_objects_keep_ids():
    assert track_centers([[(3 * i, 0), (61 - 3 * i, 1)] for i in range(20)]) == [[1, 2]] * 20


def test_dropped_frames_are_bridged_by_timestamp():
    indices = np.array([0, 1, 2, 3, 4, 5, 25, 26])
    assert track_centers([(6 * i, 0) for i in indices], times=indices / 30) == [[1]] * 8


@pytest.mark.parametrize(("gap_frames", "expected"), [(50, [[1], [1], [1]]), (70, [[-1], [-1], [2]])])
def test_lost_track_ends_after_two_seconds(gap_frames, expected):
    assert track_centers([(0, 0)] * 5 + [[]] * gap_frames + [(0, 0)] * 3)[-3:] == expected


def test_low_scores_continue_track_but_start_none():
    assert track_centers([(0, 0)] * 100, [0.9] + [0.2] * 99) == [[1]] * 100
    assert track_centers([(0, 0)] * 10, [0.2] * 10) == [[-1]] * 10


def test_false_positive_of_two_frames_gets_no_id():
    assert track_centers([[], (0, 0), (0, 0), [], [], [], (0, 0)]) == [[], [-1], [-1], [], [], [], [-1]]


def test_active_tracks_stay_bounded_on_long_stream():
    associator = TrackAssociator(0.3, 30)
    for index in range(600):  # a new object every 5 frames
        left = 100 * (index // 5)
        ids = associator.assign_ids(
            make_detections([left, 0, left + 8, 8], [0.9]), CameraMotion(np.eye(2, 3)), 1 / 30
        )
    assert ids.tolist() == [120]
    assert len(associator.get_active_ids()) <= 14


@pytest.mark.parametrize("point_count", [0, 1, 60])
def test_nearby_pairs_match_dense_distances(point_count):
    rng = np.random.default_rng(point_count)
    centers, radii, points = (
        rng.uniform(0, 99, (40, 2)),
        rng.uniform(0, 40, 40),
        rng.uniform(0, 99, (point_count, 2)),
    )
    rows, columns, _ = find_nearby_pairs(centers, radii, points)
    expected = np.argwhere(np.linalg.norm(centers[:, None] - points, axis=2) < radii[:, None])
    assert sorted(np.column_stack([rows, columns]).tolist()) == expected.tolist()


def test_greedy_matching_takes_cheapest_pair_first():
    rows, columns = match_greedily(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array([2, 9, 1, 3]))
    assert (rows.tolist(), columns.tolist()) == ([1, 0], [0, 1])
