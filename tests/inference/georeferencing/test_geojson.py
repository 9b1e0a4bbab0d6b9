import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.deduplication import cluster_views
from psyolo.inference.georeferencing.geodesy import convert_to_offsets
from psyolo.inference.georeferencing.geojson import build_geometry, format_geojson
from psyolo.inference.georeferencing.views import ImageFeatures, View
from tests.support.factories import make_detections
from tests.support.flights import ORIGIN, simulate_flight


def compute_signed_area(ring):
    x, y = (np.array(ring) - ring[0]).T
    return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def make_featureless_view(name, boxes, labels=None, pitch=-90):
    """Return a photo with 10 cm per pixel at nadir."""
    pose = CameraPose(ORIGIN, 50, 0, pitch, 0, 500, (400, 300))
    detections = make_detections(boxes, np.full(len(boxes), 0.5), labels)
    return View(
        name, (400, 300), pose, detections, lambda: ImageFeatures(np.zeros((0, 2)), np.zeros((0, 128)))
    )


@given(st.sampled_from([-180, 180, 20, 200]), st.floats(-0.002, 0.002), st.floats(0, 7), st.booleans())
def test_rings_are_closed_counterclockwise_and_cut_at_antimeridian(longitude, shift, angle, is_clockwise):
    points = complex(longitude + shift, -17) + 0.001 * np.exp(1j * angle) * 1j ** np.arange(4)
    corners = np.c_[(points.real + 180) % 360 - 180, points.imag][:: -1 if is_clockwise else 1]
    geometry = build_geometry(corners)
    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    for [ring] in polygons:
        assert ring[0] == ring[-1] and len(ring) >= 4 and compute_signed_area(ring) >= 0
        assert np.abs(ring).max() <= 180 and np.ptp(ring, axis=0).max() < 0.003
    assert sum(compute_signed_area(ring) for [ring] in polygons) == pytest.approx(2e-6, 1e-3)


@pytest.mark.parametrize("recall", [0.9, 0.4])
def test_flight_counts_each_parked_car_once(recall):
    views, car_indices, _ = simulate_flight(0, 2, 4, recall)
    cluster_ids = cluster_views(views).ids
    assert len(car_indices) > 1.5 * len(set(car_indices))
    assert (
        len(set(cluster_ids)) == len(set(car_indices)) == len(set(zip(cluster_ids, car_indices, strict=True)))
    )


def test_reversed_yaw_of_flight_line_is_corrected():
    views, car_indices, cars = simulate_flight(1, 2, 3, yaw_errors=dict.fromkeys(range(3, 6), 180))
    collection = json.loads(format_geojson(views, ["car", "van"]))
    assert list(collection["yaw_corrections"]) == ["3.jpg", "4.jpg", "5.jpg"]
    assert len(collection["features"]) == len(set(car_indices))
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in collection["features"]])
    centers = convert_to_offsets(rings[:, :4], ORIGIN).mean(1)
    np.testing.assert_allclose(centers.mean(0), cars[np.unique(car_indices)].mean(0), atol=2.5)


def test_featureless_photos_are_aligned_by_detections(caplog):
    boxes = np.array([[x, 100, x + 18, 145] for x in (100, 125, 150, 225, 250)])
    views = [make_featureless_view("a", boxes), make_featureless_view("b", boxes + 24)]  # one space off
    assert cluster_views(views).ids.tolist() == [0, 1, 2, 3, 4] * 2
    assert len(json.loads(format_geojson(views, ["car"]))["features"]) == 5
    assert "1 of 1 photo pairs have too few matching image features" in caplog.text


def test_person_beside_car_of_other_photo_stays_separate():
    views = [
        make_featureless_view("a", [[100, 100, 118, 145]]),
        make_featureless_view("b", [[105, 115, 111, 121]], [1]),
    ]
    assert cluster_views(views).ids.tolist() == [0, 1]


def test_boxes_near_horizon_are_omitted_and_counted():
    view = make_featureless_view("a", [[10, 10, 20, 20], [10, 280, 20, 290]], pitch=-5)
    collection = json.loads(format_geojson([view], ["car"]))
    assert (collection["omitted_detection_count"], len(collection["features"])) == (1, 1)
    assert "flat ground" in collection["assumption"]
