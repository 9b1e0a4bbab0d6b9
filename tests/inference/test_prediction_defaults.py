"""Prediction without options, and the calibration of the settings that it reads from the weights."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.inference.calibration import calibrate_metadata
from psyolo.inference.config import PREDICTION_DEFAULTS, InferenceConfig
from psyolo.inference.predictor import Predictor
from tests.support.inference import StubBackend, make_metadata

BLANK_IMAGE = np.zeros((256, 256, 3), np.uint8)


def make_predictor(predict_image, config=PREDICTION_DEFAULTS, **fields):
    metadata = make_metadata(**{"class_names": ("car", "van"), "image_size": 256} | fields)
    return Predictor(StubBackend(predict_image, metadata), config)


def predict_white_squares(image):
    """Return a box for each white region at least 4 px wide, and one without a score."""
    rows = cv2.connectedComponentsWithStats((image[..., 0] > 200).astype(np.uint8))[2][1:]
    boxes = [[left, top, left + width, top + height] for left, top, width, height, _ in rows if width >= 4]
    padding = [[0, 0, 1, 1]] * (100 - len(boxes))
    return boxes + padding, [[0.9, 0]] * len(boxes) + [[0, 0]] * len(padding)


def test_object_gets_one_box_with_best_class():
    boxes, scores = [[10, 10, 30, 30], [10, 10, 30, 42]], [[0.6, 0.8], [0.7, 0.3]]  # an IoU of 0.625
    [result] = make_predictor(lambda image: (boxes, scores))(BLANK_IMAGE)
    assert (result.boxes.tolist(), result.names) == (boxes[:1], ["van"])


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        ({}, {}, (0.25, 0.5)),
        ({"min_score": 0.4, "nms_iou": 0.3}, {}, (0.4, 0.3)),
        ({"min_score": 0.4, "nms_iou": 0.3}, {"min_score": 0, "nms_iou": 0.6}, (0, 0.6)),
    ],
)
def test_thresholds_come_from_options_then_weights_then_defaults(fields, options, expected):
    config = make_predictor(None, replace(PREDICTION_DEFAULTS, **options), **fields).config
    assert (config.min_score, config.nms_iou) == expected


def test_evaluation_ignores_prediction_settings_of_weights():
    predictor = make_predictor(
        None, InferenceConfig(), min_score=0.4, nms_iou=0.3, source_size_range=(256, 256)
    )
    assert predictor.config == InferenceConfig(
        min_score=0.001, nms_iou=0.7, multi_label=True, max_detections=500
    )
    assert (predictor.count_tiles(4000, 3000), predictor.compute_input_size(64)) == (0, 256)


@pytest.mark.parametrize(("score", "expected_count"), [(0.9, 1296), (0.1, 0)])
def test_every_object_above_min_score_is_returned(score, expected_count):
    corners = np.mgrid[0:252:7, 0:252:7].reshape(2, -1).T
    predictor = make_predictor(lambda image: (np.hstack([corners, corners + 5]), [[score, 0]] * len(corners)))
    assert len(predictor(BLANK_IMAGE)[0].boxes) == expected_count


def test_large_image_is_tiled_and_each_object_is_detected_once():
    image, corners = np.zeros((700, 1024, 3), np.uint8), np.mgrid[20:1000:101, 20:680:97].reshape(2, -1).T
    for left, top in corners:
        image[top : top + 8, left : left + 8] = 255
    predictor = make_predictor(predict_white_squares, source_size_range=(256, 256))
    assert sorted(predictor(image)[0].boxes[:, :2].tolist()) == corners.tolist()
    assert (predictor.count_tiles(1024, 700), predictor.count_tiles(384, 384)) == (20, 0)


@pytest.mark.parametrize(
    ("source_size_range", "longest_side", "expected"),
    [
        ((128, 400), 32, 64),  # training upscaled by at most 2
        ((128, 400), 160, 256),
        ((128, 400), 400, 256),
        ((1000, 2000), 96, 96),  # training only downscaled
        (None, 64, 128),
    ],
)
def test_image_is_upscaled_no_more_than_in_training(source_size_range, longest_side, expected):
    def predict_whole_input(image):
        assert image.shape == (expected, expected, 3)
        return [[0, 0, expected, expected]], [[0.9, 0]]

    predictor = make_predictor(predict_whole_input, source_size_range=source_size_range)
    [result] = predictor(np.zeros((longest_side, longest_side, 3), np.uint8))
    assert result.boxes.tolist() == [[0, 0, longest_side, longest_side]]


@pytest.mark.parametrize(("score_factor", "expected"), [(1, (0.4, 0.51)), (0, (None, None))])
def test_calibration_selects_thresholds_with_best_f1(synthetic_dataset, score_factor, expected):
    split = read_split(synthetic_dataset, "val").select_images(np.array([0]))
    size, box = int(split.image_sizes.max()), split.boxes[0]
    scores = np.zeros((3, len(split.class_names)))
    scores[:, split.labels[0]] = np.array([0.705, 0.705 - 1e-3, 0.305]) * score_factor
    duplicate = [*box[:3], box[1] + (box[3] - box[1]) / 0.45]  # survives NMS at 0.5
    boxes = [box, duplicate, [0, 0, 1, 1]]
    predictor = make_predictor(lambda image: (boxes, scores), class_names=split.class_names, image_size=size)
    metadata = calibrate_metadata(predictor, ImageCache(split, size))
    assert (metadata.nms_iou, metadata.min_score) == expected
    assert metadata.source_size_range == (size, size)
