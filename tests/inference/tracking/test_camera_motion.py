import cv2
import numpy as np
import pytest

from psyolo.inference.tracking.camera_motion import CameraMotionEstimator, transform_points
from tests.support.moving_scenes import make_ground

NO_BOXES = np.empty((0, 4))
POINTS = np.array([(50.0, 50), (600, 300)])


def estimate_motion(first_image, second_image, first_boxes=NO_BOXES):
    estimator = CameraMotionEstimator()
    assert estimator.estimate_motion(first_image, first_boxes).is_cut
    return estimator.estimate_motion(second_image, NO_BOXES)


@pytest.mark.parametrize(
    ("shift", "degrees", "zoom"), [((0, 0), 0, 1), ((17, -9), 3, 1.04), ((190, 40), 0, 1)]
)
def test_estimate_recovers_known_transform(shift, degrees, zoom):
    ground, matrix = make_ground(900, 500), cv2.getRotationMatrix2D((320, 180), degrees, zoom)
    matrix[:, 2] -= shift
    motion = estimate_motion(ground[:360, :640], cv2.warpAffine(ground, matrix, (640, 360)))
    assert motion.is_known and not motion.is_cut
    np.testing.assert_allclose(
        transform_points(POINTS, motion.matrix), transform_points(POINTS, matrix), atol=0.7
    )


def test_detected_object_that_fills_most_of_frame_is_not_camera_motion():
    first_image, second_image, vehicle = (
        make_ground(640, 360),
        make_ground(640, 360),
        make_ground(440, 360, 1),
    )
    first_image[:, :440], second_image[:, 8:448] = vehicle, vehicle
    assert estimate_motion(first_image, second_image).matrix[0, 2] == pytest.approx(8, abs=0.5)
    motion = estimate_motion(first_image, second_image, np.array([[0, 0, 440, 360]]))
    np.testing.assert_allclose(transform_points(POINTS, motion.matrix), POINTS, atol=0.7)


@pytest.mark.parametrize("second_image", [make_ground(320, 180, 1), make_ground(200, 180)])
def test_unrelated_or_resized_frame_is_cut(second_image):
    assert estimate_motion(make_ground(320, 180), second_image).is_cut


def test_noise_blank_and_tiny_frames_are_unknown_motion_without_cut():
    noise = np.random.default_rng(0).integers(90, 110, (2, 180, 320, 3), np.uint8)
    blank_pair = make_ground(320, 180), np.zeros((180, 320, 3), np.uint8)
    for images in (noise, blank_pair, noise[:, :1, :2]):
        motion = estimate_motion(*images)
        assert not motion.is_cut
        np.testing.assert_allclose(motion.matrix, np.eye(2, 3), atol=0.5)
