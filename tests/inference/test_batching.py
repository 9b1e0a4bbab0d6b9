import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import psyolo
from psyolo.inference import sources
from psyolo.inference.config import InferenceConfig
from psyolo.inference.frame import Frame
from psyolo.inference.predictor import Predictor
from psyolo.inference.preprocessing import plan_letterbox
from psyolo.structures import Predictions
from tests.support.inference import make_metadata, make_stub_predictor

# The first three have the padded size 128x96.
SIZES = [(256, 144), (250, 160), (128, 90), (100, 200), (256, 144), (640, 360), (256, 144)]


class RedBoxBackend:
    """Predicts the bounding box of the red pixels as NumPy arrays, and records its input shapes."""

    name, device, precision, requires_nms, embedded_nms = "stub", torch.device("cpu"), "float32", True, None

    def __init__(self, input_shape=None):
        self.metadata = make_metadata(class_names=["red"], image_size=128)
        self.input_shape, self.shapes = input_shape, []

    def __call__(self, images):
        self.shapes.append(tuple(images.shape[:3]))
        boxes, scores = np.zeros((len(images), 1, 4), np.float32), np.zeros((len(images), 1, 1), np.float32)
        for index, image in enumerate(np.asarray(images)):
            rows, columns = np.nonzero(image[..., 0] > 127)
            if len(rows):
                boxes[index], scores[index] = (
                    [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1],
                    1,
                )
        return Predictions(boxes, scores)


def make_image(index):
    """Return the image of SIZES[index] with one red box, and that box."""
    (width, height), box = SIZES[index], [10 + 4 * index, 20, 60 + 4 * index, 70]
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2], 0] = 255
    return image, box


def assert_boxes(results, count=None, tolerance=2.5):
    expected = [[make_image(index)[1]] for index in range(count or len(SIZES))]
    np.testing.assert_allclose([result.boxes for result in results], expected, atol=tolerance)


IMAGES = [make_image(index)[0] for index in range(len(SIZES))]


def test_list_is_batched_by_padded_size_and_keeps_order():
    predictor = Predictor(backend := RedBoxBackend(), InferenceConfig(batch_size=4))
    results = predictor(IMAGES)
    assert backend.shapes == [(3, 96, 128), (1, 128, 64), (3, 96, 128)]
    assert_boxes(results)
    for result, image in zip(results, IMAGES, strict=True):
        np.testing.assert_array_equal(result.boxes, predictor.predict_image(image).boxes)


def test_tiles_of_several_frames_share_batches():
    predictor = Predictor(backend := RedBoxBackend(), InferenceConfig(batch_size=8, tile=144))
    results = predictor([IMAGES[0], IMAGES[4]])
    assert backend.shapes == [(2, 96, 128), (4, 128, 128)]
    for result, index in zip(results, (0, 4), strict=True):
        np.testing.assert_array_equal(result.boxes, predictor.predict_image(IMAGES[index]).boxes)


def test_gpu_pipeline_pads_short_last_batch_to_earlier_size():
    predictor = Predictor(backend := RedBoxBackend(), InferenceConfig(batch_size=3))
    predictor.is_on_gpu = True
    frames = [Frame(IMAGES[0])] * 10
    assert len(list(predictor.predict_frames(frames, parallel=True))) == 10
    assert backend.shapes == [(3, 96, 128)] * 4
    assert_boxes(predictor(IMAGES))
    predictor(IMAGES[0])
    assert backend.shapes[-1] == (1, 96, 128)


def test_pickled_predictor_returns_same_boxes():
    predictor = Predictor(RedBoxBackend(), InferenceConfig())
    assert_boxes(pickle.loads(pickle.dumps(predictor))(IMAGES))


def test_generator_source_is_not_read_ahead():
    read_indices = []
    images = (read_indices.append(index) or image for index, image in enumerate(IMAGES))
    next(Predictor(RedBoxBackend(), InferenceConfig(batch_size=4)).stream(images))
    assert read_indices == [0]


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_stream_yields_partial_batch_before_read_error(is_on_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "get_cpu_count", lambda: 6)  # three decoder threads
    paths = [tmp_path / f"{index}.png" for index in range(len(IMAGES))]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    paths[5].write_bytes(paths[5].read_bytes()[:100])
    predictor, results = Predictor(RedBoxBackend(), InferenceConfig(batch_size=4)), []
    predictor.is_on_gpu = is_on_gpu
    with pytest.raises(psyolo.UserError, match=r"5\.png"):
        for result in predictor.stream(paths):
            results.append(result)
    assert_boxes(results, 5)
    assert [result.path for result in predictor(tmp_path)] == [*paths[:5], paths[6]]


def test_closing_stream_ends_its_threads():
    predictor, threads = Predictor(RedBoxBackend(), InferenceConfig(batch_size=2)), set(threading.enumerate())
    predictor.is_on_gpu = True
    next(results := predictor.stream(IMAGES * 4))
    results.close()
    assert set(threading.enumerate()) <= threads


def test_fixed_shape_backend_receives_fitted_images():
    predictor = Predictor(backend := RedBoxBackend((2, 96, 160)), InferenceConfig())
    assert_boxes(predictor(IMAGES))
    assert backend.shapes == [(2, 96, 160)] * 3 + [(1, 96, 160)]
    with pytest.raises(psyolo.UserError, match="fixed input of 160x96"):
        predictor(IMAGES, image_size=192)


def test_fitted_size_is_largest_that_fits():
    rng = np.random.default_rng(0)
    for size, fixed_size in zip(
        rng.integers(1, 5000, (500, 2)), 32 * rng.integers(2, 60, (500, 2)), strict=True
    ):
        resized_size = plan_letterbox(tuple(size), 10_000, tuple(fixed_size)).resized_size
        assert (resized_size <= fixed_size).all()
        assert resized_size == pytest.approx(size * (fixed_size / size).min(), abs=1)


def make_vehicle_predictor():
    """A truck with a duplicate whose best class is car, and two cars with an IoU of 1/3."""
    boxes = [[0, 0, 20, 20], [1, 0, 21, 20], [40, 40, 60, 60], [50, 40, 70, 60]]
    scores = [[0.625, 0.875], [0.75, 0.5], [0.5, 0], [0.375, 0]]
    options = {"multi_label": False, "min_score": 0.25, "nms_iou": 0.5}
    return make_stub_predictor(lambda _: (boxes, scores), ["Car", "truck"], 96, **options)


@pytest.mark.parametrize(
    ("options", "expected_scores"),
    [
        ({}, [0.875, 0.5, 0.375]),
        ({"min_score": 0.4}, [0.875, 0.5]),
        ({"nms_iou": 0.3}, [0.875, 0.5]),
        ({"classes": ["cAR"]}, [0.5, 0.375]),
        ({"classes": "truck"}, [0.875]),
    ],
)
def test_call_options_apply_to_that_call_only(options, expected_scores):
    predictor, image = make_vehicle_predictor(), np.zeros((96, 96, 3), np.uint8)
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda values: predictor(image, **values)[0], [options, {}] * 4))
    assert [result.scores.tolist() for result in results] == [expected_scores, [0.875, 0.5, 0.375]] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["bus"]}, "'bus'. The model detects: Car, truck"),
        ({"classes": [0]}, "unknown class name 0"),
        ({"classes": []}, "is empty"),
        ({"min_score": 2}, "`min_score` cannot be 2"),
        ({"precision": "fp16"}, "psyolo.load"),
        ({"minscore": 0.5}, "Unknown setting"),
    ],
)
def test_invalid_call_option_raises(options, message):
    with pytest.raises(psyolo.UserError, match=message):
        make_vehicle_predictor()(IMAGES[0], **options)
