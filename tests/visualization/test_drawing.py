import cv2
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from psyolo.structures import Detections
from psyolo.visualization.drawing import compute_class_colors, draw_detections


def test_legend_avoids_detections_and_box_has_class_color():
    detections = Detections(np.array([[5.0, 5, 15, 15]]), np.array([0.9]), np.array([1]))
    canvas = draw_detections(np.full((200, 300, 3), 90, np.uint8), detections, ["car", "van"])
    assert (canvas[5:15, 5:15] == 90).all()
    assert (canvas[0, -1] == 30).all()
    np.testing.assert_allclose(canvas[4, 4], 255 * compute_class_colors(["car", "van"])[1], atol=1)


def test_captions_cover_no_object():
    corners = np.random.default_rng(0).integers(60, 360, (40, 2)) // 20 * 20
    boxes = np.unique(np.hstack([corners, corners + 12]), axis=0)
    detections = Detections(boxes, np.linspace(0.9, 0.3, len(boxes)), np.zeros(len(boxes), int))
    canvas = draw_detections(np.full((400, 400, 3), 90, np.uint8), detections, ["car"])
    assert all((canvas[top:bottom, left:right] == 90).all() for left, top, right, bottom in boxes)
    outline_pixel_count = 4 * 13 * len(boxes)
    assert (canvas[40:] != 90).any(2).sum() > 2 * outline_pixel_count


@pytest.mark.parametrize(("class_count", "min_delta_e"), [(4, 35), (10, 25), (80, 15)])
def test_class_colors_are_distinct_and_independent_of_class_order(class_count, min_delta_e):
    names = [f"class {label}" for label in range(class_count)]
    colors = compute_class_colors(names)
    assert pdist(cv2.cvtColor(colors[None].astype(np.float32), cv2.COLOR_RGB2Lab)[0]).min() > min_delta_e
    np.testing.assert_equal(compute_class_colors([name.upper() for name in names[::-1]]), colors[::-1])
