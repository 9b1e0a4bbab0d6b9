import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest

from psyolo.errors import UserError
from psyolo.inference import image_references
from psyolo.inference.results import FrameDetections


@pytest.fixture
def result(tmp_path):
    image = np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8)
    cv2.imwrite(str(tmp_path / "a.png"), image[..., ::-1])
    boxes = np.array([[10, 20, 30, 50], [60.5, 0, 80, 9.5]], np.float32)
    arrays = boxes, np.array([0.9, 0.4], np.float32), np.array([1, 0])
    options = {"class_names": ["car", "van"], "track_ids": np.array([7, 8])}
    return FrameDetections(*arrays, ["van", "car"], tmp_path / "a.png", None, image, **options)


@pytest.mark.parametrize("index", [-1, slice(1, None), [1], np.array([False, True])])
def test_indexing_selects_every_field(result, index):
    selected = result[index]
    assert (selected.names, selected.track_ids.tolist(), selected.boxes.shape) == (["car"], [8], (1, 4))


def test_iteration_yields_each_box(result):
    assert [item.names for item in result] == [["van"], ["car"]]


def test_crops_are_read_from_the_unchanged_file_only(result):
    released = result.release_image(None)
    assert np.array_equal(released.crop_objects(2)[1], result.image[:12, 58:82])
    assert np.array_equal(released.plot(), result.plot())
    cv2.imwrite(str(result.path), result.image * 0)
    with pytest.raises(UserError, match="changed"):
        released.plot()


def test_in_memory_image_is_not_plotted_after_it_was_overwritten(result):
    expected, original = result.plot(), result.image.copy()
    released = replace(result, path=None).release_image(None)
    assert np.array_equal(released.plot(), expected)
    result.image[:] = 0
    for stale_result in (released, pickle.loads(pickle.dumps(released))):
        with pytest.raises(UserError, match="overwritten"):
            stale_result.plot()
        assert np.array_equal(stale_result.plot(original), expected)


def test_results_retain_a_bounded_number_of_in_memory_images(result, monkeypatch):
    monkeypatch.setattr(image_references, "MAX_RETAINED_BYTES", 2 * result.image.nbytes)
    results = [replace(result, path=None, image=result.image.copy()).release_image(None) for _ in range(3)]
    assert np.array_equal(results[1].read_image(), result.image)
    with pytest.raises(UserError, match="freed"):
        results[0].read_image()


def test_save_plot_overwrites_no_file(result, tmp_path):
    result.save_plot(tmp_path / "b.png")
    assert np.array_equal(cv2.imread(str(tmp_path / "b.png"))[..., ::-1], result.plot())
    with pytest.raises(UserError, match="also an input"):
        result.save_plot(result.path)


def test_conversions_keep_track_ids(result):
    assert result.to_pandas()["track_id"].tolist() == [7, 8]
    assert result.to_supervision().tracker_id.tolist() == [7, 8]
    assert len(result[:0].to_pandas()) == len(result[:0].to_supervision()) == 0
