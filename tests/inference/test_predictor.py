import numpy as np
import pytest

import psyolo
from psyolo.data.image_io import read_image
from tests.support.inference import make_stub_predictor, save_random_weights, write_video


def predict_red_region(image):
    """Return the bounding box of the red pixels, with score 1."""
    rows, columns = np.nonzero(image[..., 0].astype(int) - image[..., 1] > 127)
    return [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], [[1]]


@pytest.mark.parametrize(("width", "height"), [(3775, 1571), (701, 1280), (1280, 1280)])
def test_predictor_returns_boxes_in_original_pixels(width, height):
    image, box = np.zeros((height, width, 3), np.uint8), [width - 300, height - 251, width - 60, height - 20]
    image[box[1] : box[3], box[0] : box[2], 0] = 255
    [result] = make_stub_predictor(predict_red_region, ["red"], 1280)(image)
    assert result.boxes[0] == pytest.approx(box, abs=0.5 * max(width, height) / 1280)


def test_predictor_returns_same_boxes_for_path_and_array(synthetic_dataset, tmp_path):
    predictor = psyolo.load(save_random_weights(tmp_path / "w.safetensors"), min_score=0, max_detections=10)
    path = synthetic_dataset / "VisDrone2019-DET-val" / "images" / "scene_0000.jpg"
    [path_result], [array_result] = predictor(path), predictor(read_image(path))
    assert (path_result.boxes.shape, path_result.boxes.dtype) == ((10, 4), np.float32)
    np.testing.assert_array_equal(array_result.boxes, path_result.boxes)
    assert path_result.names == [predictor.class_names[label] for label in path_result.labels]
    assert (path_result.path, array_result.path) == (path, None)


def test_stream_yields_frame_index_and_image_and_call_drops_image(tmp_path):
    predictor = make_stub_predictor(predict_red_region, ["red"], 96)
    video_path = write_video(tmp_path / "clip.mkv", 3)
    assert [(result.frame, result.image[0, 0, 1]) for result in predictor.stream(video_path)] == [
        (0, 0),
        (1, 10),
        (2, 20),
    ]
    assert [result.image for result in predictor(video_path)] == [None] * 3


def test_call_with_camera_index_raises():
    with pytest.raises(psyolo.UserError, match="stream"):
        make_stub_predictor(predict_red_region, ["red"], 96)(0)


def test_load_rejects_tile_overlap_without_tile():
    with pytest.raises(psyolo.UserError, match="has no effect without `tile`"):
        psyolo.load("hit-uav-n", tile=None, tile_overlap=0.3)
