import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from psyolo.inference.tiling import compute_tile_windows, merge_tile_detections
from tests.support.factories import make_detections
from tests.support.inference import make_stub_predictor


def sort_boxes(boxes):
    return np.array(sorted(np.round(boxes, 2).tolist())).reshape(-1, 4)


def make_perfect_detections(ground_truth, windows, rng, detect_in_whole_image):
    """Return each window's detections: the ground truth clipped to it, with random scores."""
    window_detections = []
    for index, window in enumerate(windows):
        boxes = (ground_truth - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] > 1).all(1) & (index > 0 or detect_in_whole_image)]
        window_detections.append(make_detections(boxes, rng.uniform(0.3, 1, len(boxes))))
    return window_detections


def predict_white_regions(image):
    """Return 50 boxes. Those of white regions larger than 30 pixels have a nonzero score."""
    boxes, scores = np.zeros((50, 4)), np.zeros((50, 1))
    regions = cv2.connectedComponentsWithStats((image[..., 0] > 127).astype(np.uint8))[2][1:]
    for index, (left, top, width, height, area) in enumerate(regions.tolist()):
        boxes[index], scores[index] = [left, top, left + width, top + height], 0.9 * (area > 30)
    return boxes, scores


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(100, 1200), st.floats(0.05, 0.5))
def test_tile_windows_have_equal_size_cover_image_and_overlap(width, height, tile_size, overlap):
    image_window, *tiles = compute_tile_windows(width, height, tile_size, overlap).tolist()
    assert image_window == [0, 0, width, height]
    assert bool(tiles) == (max(width, height) > tile_size)
    for axis, length in enumerate((width, height)) if tiles else ():
        starts, ends = np.array(sorted({(tile[axis], tile[axis + 2]) for tile in tiles})).T
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends - starts == min(tile_size, length)).all()
        assert (ends[:-1] - starts[1:] >= tile_size * overlap - 1).all()


@given(st.integers(0, 10**6), st.booleans())
def test_merge_returns_each_of_dense_objects_once(seed, detect_in_whole_image):
    rng = np.random.default_rng(seed)
    corners = np.array([(x, y) for x in range(0, 460, 6) for y in range(130, 290, 14)]) + rng.uniform(0, 2, 2)
    ground_truth = np.hstack([corners, corners + np.array([20, 30])])  # adjacent boxes have an IoU of 0.54
    windows = compute_tile_windows(500, 400, 200, 0.2)
    window_detections = make_perfect_detections(ground_truth, windows, rng, detect_in_whole_image)
    merged = merge_tile_detections(window_detections, windows)
    np.testing.assert_allclose(sort_boxes(merged.boxes), sort_boxes(ground_truth), atol=0.02)
    assert (np.diff(merged.scores) <= 0).all()


@given(st.integers(0, 10**6), st.booleans())
def test_merge_joins_object_larger_than_tile(seed, detect_in_whole_image):
    rng = np.random.default_rng(seed)
    ground_truth = np.hstack([rng.uniform(0, 200, (1, 2)), rng.uniform(300, 600, (1, 2))])
    windows = compute_tile_windows(600, 600, 200, 0.2)
    window_detections = make_perfect_detections(ground_truth, windows, rng, detect_in_whole_image)
    np.testing.assert_allclose(
        merge_tile_detections(window_detections, windows).boxes, ground_truth, atol=0.01
    )


def test_merge_drops_truncated_box_of_other_class():
    window_detections = [
        make_detections([], []),
        make_detections([[190, 5, 200, 25]], [0.9], [1]),
        make_detections([[30, 5, 60, 25]], [0.6], [0]),
    ]
    merged = merge_tile_detections(window_detections, compute_tile_windows(360, 200, 200, 0.2))
    assert (merged.boxes.tolist(), merged.labels.tolist()) == ([[190, 5, 220, 25]], [0])


def test_merge_without_detections_is_empty():
    windows = compute_tile_windows(360, 200, 200, 0.2)
    assert merge_tile_detections([make_detections([], [])] * 3, windows).boxes.shape == (0, 4)


def test_tiled_predictor_detects_objects_too_small_in_4k_frame():
    ground_truth = np.array([[x, x // 2, x + 12, x // 2 + 10] for x in range(3, 3800, 211)])
    image = np.zeros((2160, 3840, 3), np.uint8)
    for left, top, right, bottom in ground_truth:
        image[top:bottom, left:right] = 255
    [untiled], [tiled] = (
        make_stub_predictor(predict_white_regions, ["white"], 640, tile=tile)(image) for tile in (None, 640)
    )
    assert len(untiled.boxes) == 0
    assert sort_boxes(tiled.boxes).tolist() == ground_truth.tolist()


def test_merge_joins_objects_on_seams_of_ten_thousand_tiles():
    windows = compute_tile_windows(8020, 8020, 100, 0.2)
    ground_truth = np.array([[x, x, x + 40, x + 40] for x in range(70, 7900, 800)])
    window_detections = make_perfect_detections(ground_truth, windows, np.random.default_rng(0), False)
    assert len(windows) == 10_001
    assert (
        sort_boxes(merge_tile_detections(window_detections, windows).boxes).tolist() == ground_truth.tolist()
    )
