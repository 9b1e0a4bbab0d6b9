import cv2
import numpy as np
import pytest

from psyolo.errors import UserError
from psyolo.inference.tracking.camera_motion import CameraMotion
from psyolo.inference.tracking.counting import TrackCounter, is_inside_polygon
from psyolo.inference.tracking.regions import parse_regions
from psyolo.structures import Detections


def count_path(centers, lines=None, zones=None, labels=None, is_ended=False):
    """Return the counts of one track of a 10 px box."""
    counter = TrackCounter(("car", "van"), parse_regions(lines, "line"), parse_regions(zones, "zone"), False)
    ids, motion = np.array([1]), CameraMotion(np.eye(2, 3))
    for (x, y), label in zip(centers, labels or [0] * len(centers), strict=True):
        boxes = np.array([[x - 5, y - 5, x + 5, y + 5]])
        counter.update_counts(
            Detections(boxes, np.array([0.5]), np.array([label]), track_ids=ids), ids, motion
        )
    if is_ended:
        counter.update_counts(Detections(boxes[:0], ids[:0], ids[:0], track_ids=ids[:0]), ids[:0], motion)
    return counter.get_counts()


@pytest.mark.parametrize("line", ["0,50,100,50", "100,50,0,50"])
@pytest.mark.parametrize(
    ("centers", "down_count", "up_count"),
    [
        ([(50, y) for y in (40, 49, 52, 48, 51, 48, 60)], 1, 0),
        ([(50, y) for y in (60, 48, 52, 48, 60)], 0, 0),
        ([(50, y) for y in (90, 10, 90, 10)], 1, 2),
        ([(50, 40), (150, 40), (150, 60), (50, 60)], 0, 0),  # around the end
        ([(-20, 10), (60, 90)], 1, 0),
    ],
)
def test_line_counts_crossings_by_direction_without_jitter(line, centers, down_count, up_count):
    counts = count_path(centers, line)["lines"]["line1"]
    assert (counts["down"].get("car", 0), counts["up"].get("car", 0)) == (down_count, up_count)


@pytest.mark.parametrize("line", [[(50, 0), (60, 100)], [(60, 100), (50, 0)]])
def test_steep_line_counts_left_and_right(line):
    assert count_path([(0, 50), (99, 50)], {"gate": line})["lines"] == {
        "gate": {"right": {"car": 1}, "left": {}}
    }


@pytest.mark.parametrize("is_ended", [False, True])
def test_track_counts_once_under_its_majority_class(is_ended):
    centers, zones = [(5, 5), (50, 5), (5, 5), (50, 5), (50, 5)], ["lot=0,0,20,0,0,20", "0,50,9,50,0,60"]
    counts = count_path(centers, "30,0,30,10", zones, [0, 1, 1, 1, 0], is_ended)
    assert counts["objects"] == {"van": 1}
    assert counts["zones"] == {"lot": {"van": 1}, "zone2": {}}
    assert counts["lines"]["line1"] == {"right": {"van": 2}, "left": {"van": 1}}


@pytest.mark.parametrize("seed", range(5))
def test_polygon_test_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    polygon, points = rng.random((7, 2), np.float32), rng.random((200, 2))
    expected = [cv2.pointPolygonTest(polygon, point, False) > 0 for point in points.tolist()]
    assert is_inside_polygon(points, polygon).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        *(
            ("line", text)
            for text in ("", "1,2,3", "1,2,1,2", "a,b,c,d", "0,0,nan,9", "0,0.5,1,0.5", "0,0,1,1,2,2")
        ),
        ("line", [(0, 0), (5, 5)]),
        ("line", ["a=0,0,5,5", "a=0,0,9,9"]),
        ("zone", "0,0,5,5"),
        ("zone", "0,0,5,5,9,9"),
    ],
)
def test_invalid_region_is_rejected(kind, specs):
    with pytest.raises(UserError, match=kind):
        parse_regions(specs, kind)
