"""The camera's motion between consecutive frames, from sparse optical flow on the background."""

from typing import NamedTuple

import cv2
import numpy as np

_FLOW_SIZE = 480  # the longest side of the downscaled frame, in pixels
_MAX_CORNERS, _CORNERS_PER_SIDE = 120, 16
_MIN_INLIERS, _MIN_INLIER_FRACTION = 8, 0.25
_MAX_SCALE_CHANGE = 1.5
_THUMBNAIL_SIZE, _MIN_CONTRAST, _MAX_CUT_CORRELATION = (32, 18), 4.0, 0.6


class CameraMotion(NamedTuple):
    """`matrix` [2, 3] maps pixels of the previous frame to the current one. It is the identity if unknown."""

    matrix: np.ndarray
    is_known: bool = True
    is_cut: bool = False  # the frame starts a scene: the first frame, or one unrelated to its predecessor


def transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply an affine `matrix` [2, 3] to xy `points` [N, 2]."""
    return points @ matrix[:, :2].T + matrix[:, 2]


class CameraMotionEstimator:
    """Fits a translation, rotation and zoom between each frame and the previous one."""

    def __init__(self) -> None:
        self._shape: tuple[int, ...] | None = None
        self._gray, self._corners = np.empty((0, 0), np.uint8), np.empty((0, 2), np.float32)

    def estimate_motion(self, image: np.ndarray, boxes: np.ndarray) -> CameraMotion:
        """Return the motion to the RGB uint8 `image`. Its xyxy `boxes` may move, and so are not sampled."""
        gray = _downscale_image(image)
        scales = np.divide(gray.shape[::-1], image.shape[1::-1])
        previous_gray, previous_corners, previous_shape = self._gray, self._corners, self._shape
        self._gray, self._shape = gray, image.shape
        self._corners = _find_background_corners(gray, boxes * np.tile(scales, 2))
        if image.shape != previous_shape:
            return CameraMotion(np.eye(2, 3), is_known=False, is_cut=True)
        matrix = _fit_motion(previous_gray, gray, previous_corners, (0, 0))
        if matrix is None and len(previous_corners) >= _MIN_INLIERS:  # a shift beyond the flow's range
            shift, _ = cv2.phaseCorrelate(previous_gray.astype(np.float32), gray.astype(np.float32))
            matrix = _fit_motion(previous_gray, gray, previous_corners, (shift[0], shift[1]))
        if matrix is None:
            return CameraMotion(np.eye(2, 3), is_known=False, is_cut=_is_scene_cut(previous_gray, gray))
        # OpenCV puts pixel centers at integers, and boxes put pixel edges there.
        to_flow_pixels = np.array([[scales[0], 0, -0.5], [0, scales[1], -0.5], [0, 0, 1]])
        return CameraMotion(
            np.linalg.solve(to_flow_pixels, np.vstack([matrix, [0, 0, 1]]) @ to_flow_pixels)[:2]
        )


def _downscale_image(image: np.ndarray) -> np.ndarray:
    """Return `image` in gray, with a longest side of at most _FLOW_SIZE."""
    scale = _FLOW_SIZE / max(image.shape[:2])
    if scale >= 1:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    width, height = (max(round(side * scale), 1) for side in image.shape[1::-1])
    # Area interpolation is fast only for a factor of 2, and linear interpolation alone aliases.
    gray = cv2.cvtColor(cv2.resize(image, (2 * width, 2 * height)), cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)


def _find_background_corners(gray: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return corners [N, 2] outside `boxes`, spaced apart so that no single object holds the majority."""
    half_size = cv2.pyrDown(gray)
    mask = np.ones_like(half_size)
    for left, top, right, bottom in (boxes / 2 + [-1, -1, 2, 2]).clip(min=0).astype(int).tolist():
        mask[top:bottom, left:right] = 0
    min_distance = max(half_size.shape) / _CORNERS_PER_SIDE
    corners = cv2.goodFeaturesToTrack(half_size, _MAX_CORNERS, 0.002, min_distance, mask=mask)
    return np.empty((0, 2), np.float32) if corners is None else 2 * corners.reshape(-1, 2)


def _fit_motion(
    previous_gray: np.ndarray, gray: np.ndarray, corners: np.ndarray, initial_shift: tuple[float, float]
) -> np.ndarray | None:
    """Return the similarity transform [2, 3] that the flow of `corners` agrees on, or None."""
    if len(corners) < _MIN_INLIERS:
        return None
    moved_corners, status, _ = cv2.calcOpticalFlowPyrLK(
        previous_gray,
        gray,
        corners,
        corners + np.array(initial_shift, np.float32),
        winSize=(16, 16),
        maxLevel=3,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_found = status.ravel() == 1
    min_inliers = max(_MIN_INLIERS, _MIN_INLIER_FRACTION * is_found.sum())
    if is_found.sum() < min_inliers:
        return None
    matrix, inliers = cv2.estimateAffinePartial2D(
        corners[is_found], moved_corners[is_found], ransacReprojThreshold=1.0, maxIters=200
    )
    if matrix is None or inliers.sum() < min_inliers:
        return None
    return matrix if 1 / _MAX_SCALE_CHANGE < np.hypot(*matrix[0, :2]) < _MAX_SCALE_CHANGE else None


def _is_scene_cut(previous_gray: np.ndarray, gray: np.ndarray) -> bool:
    """Return whether two frames differ in layout. Flow also fails on water, noise and blank frames."""
    thumbnails = [
        cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).ravel()
        for image in (previous_gray, gray)
    ]
    if min(thumbnail.std() for thumbnail in thumbnails) < _MIN_CONTRAST:
        return False
    return bool(np.corrcoef(thumbnails).min() < _MAX_CUT_CORRELATION)
