"""Textured ground with red squares, and a predictor that finds them."""

import cv2
import numpy as np

from tests.support.inference import make_stub_predictor

OBJECT_SIZE = 8


def make_ground(width, height, seed=0):
    """Return a gray RGB image with texture at several scales."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.random((height // scale + 2, width // scale + 2)), (width, height))
        for scale in (4, 12, 40)
    ]
    return np.repeat((60 * sum(layers)).astype(np.uint8)[..., None], 3, 2)


def render_frames(camera_xs, corners_by_frame, size=(192, 96)):
    """Yield a view at each of `camera_xs`, with a square at each top-left corner, in ground pixels."""
    ground = make_ground(size[0] + max(camera_xs), size[1])
    for camera_x, corners in zip(camera_xs, corners_by_frame, strict=True):
        scene = ground.copy()
        for x, y in corners:
            scene[y : y + OBJECT_SIZE, x : x + OBJECT_SIZE] = (255, 0, 0)
        yield scene[:, camera_x : camera_x + size[0]].copy()


def make_square_predictor(image_size=192, **options):
    """Return a predictor that reports each red square as a car."""

    def find_squares(image):
        mask = (image[..., 0] > 160) & (image[..., 1] < 80)
        rectangles = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, :4]
        boxes, scores = np.zeros((8, 4)), np.zeros((8, 2))
        boxes[: len(rectangles)] = np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]])
        scores[: len(rectangles), 0] = 0.9
        return boxes, scores

    return make_stub_predictor(find_squares, ("car", "van"), image_size, **{"min_score": 0.3} | options)
