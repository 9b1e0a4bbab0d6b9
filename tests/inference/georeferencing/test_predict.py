import importlib
import json

import cv2
import numpy as np
import pytest
import rasterio
from rasterio import Affine
from rasterio.enums import ColorInterp
from rasterio.warp import transform

import psyolo
from psyolo.data.image_io import read_image
from psyolo.errors import UserError
from psyolo.inference.georeferencing import inputs, raster_detection
from psyolo.inference.georeferencing.geodesy import convert_to_offsets, convert_to_positions
from psyolo.inference.georeferencing.raster import open_raster
from tests.inference.test_tiling import predict_white_regions, sort_boxes
from tests.support.flights import ORIGIN, write_photo
from tests.support.inference import make_stub_predictor

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM = {"crs": "EPSG:32719", "transform": Affine(0.1, 0, 350_000, 0, -0.1, 6_300_000)}
# On seams and corners of 128-pixel tiles; the last box is larger than a tile.
BOXES = np.array([[5, 5, 25, 15], [85, 85, 135, 135], [180, 30, 200, 50], [20, 200, 170, 250]])


def draw_boxes(size=(400, 300)):
    samples = np.full((3, size[1], size[0]), 50, np.uint8)
    for left, top, right, bottom in BOXES:
        samples[:, top:bottom, left:right] = 255
    return samples


def write_raster(path, samples, mask=None, **profile):
    count, height, width = samples.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=samples.dtype, **profile) as dataset:
        if count == 4:
            dataset.colorinterp = [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha]
        dataset.write(samples)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def read_boxes(directory):
    boxes = np.array([row["bbox"] for row in json.loads((directory / "detections.json").read_text())])
    return sort_boxes(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))


def read_features(directory):
    return json.loads((directory / "detections.geojson").read_text())["features"]


@pytest.fixture
def network_inputs(monkeypatch):
    """Makes `predict` detect white regions in 128-pixel tiles, and lists the images that its network gets."""
    images = []

    def predict_image(image):
        images.append(image)
        return predict_white_regions(image)

    predictor = make_stub_predictor(predict_image, ["white"], 128, tile=128, multi_label=False, min_score=0.5)
    monkeypatch.setattr(importlib.import_module("psyolo.api.predict"), "load", lambda *_, **__: predictor)
    return images


@pytest.fixture
def small_limits(monkeypatch):
    """Makes a 400x300 raster count as too large to decode at once."""
    monkeypatch.setattr(inputs, "MAX_PIXELS", 100_000)
    for module in (inputs, raster_detection):
        monkeypatch.setattr(module, "MAX_OVERVIEW_PIXELS", 30_000)


@pytest.mark.parametrize(
    "profile",
    [
        UTM | {"tiled": True, "blockxsize": 64, "blockysize": 64},
        {"crs": "EPSG:2263", "transform": Affine(0.3, 0.1, 1e6, 0.1, -0.3, 2e5)},  # rotated, in feet
        {"crs": "EPSG:4326", "transform": Affine(1e-6, 0, -70, 0, 1e-6, -33)},  # south up
    ],
)
def test_raster_objects_appear_once_at_their_coordinates(tmp_path, network_inputs, small_limits, profile):
    path = write_raster(tmp_path / "a #1?.tif", draw_boxes(), **profile)
    assert psyolo.predict("stub", path, tmp_path / "out", save=["geojson"]) == []
    assert read_boxes(tmp_path / "out").tolist() == sorted(BOXES.tolist())
    boxes = []
    for feature in read_features(tmp_path / "out"):
        x, y = transform("EPSG:4326", profile["crs"], *np.transpose(feature["geometry"]["coordinates"][0]))
        pixels = np.linalg.solve(np.reshape(profile["transform"][:9], (3, 3)), [x, y, np.ones(5)])[:2]
        boxes.append(np.hstack([pixels.min(1), pixels.max(1)]))
        expected = {"class": "white", "score": 0.9, "source": path.name, "georeference": "GeoTIFF"}
        assert feature["properties"] == expected | {"sources": [path.name]}
    np.testing.assert_allclose(sort_boxes(boxes), sort_boxes(BOXES), atol=0.05)


def test_small_geotiff_has_same_detections_with_and_without_geojson(tmp_path, network_inputs):
    path = write_raster(tmp_path / "a.tif", draw_boxes(), **UTM)
    for name in ("json", "geojson"):
        psyolo.predict("stub", path, tmp_path / name, save=[name])
    assert read_boxes(tmp_path / "json").tolist() == read_boxes(tmp_path / "geojson").tolist()
    assert len(network_inputs) == 2 * (1 + 12)


@pytest.mark.parametrize("kind", ["nodata", "alpha", "mask"])
def test_no_data_tiles_and_boxes_are_skipped(tmp_path, network_inputs, small_limits, kind):
    samples, mask = draw_boxes(), np.full((300, 400), 255, np.uint8)
    samples[:, :, 260:], mask[:, 260:] = 254, 0  # bright enough to be detected
    samples = np.vstack([samples, mask[None]]) if kind == "alpha" else samples
    options = {"nodata": {"nodata": 254}, "alpha": {}, "mask": {"mask": mask}}[kind]
    psyolo.predict("stub", write_raster(tmp_path / "a.tif", samples, **UTM | options), tmp_path / "out")
    assert len(network_inputs) == 9  # of 12 tiles
    assert read_boxes(tmp_path / "out").tolist() == sorted(BOXES.tolist())


def test_large_plain_tiff_gets_overview_and_rejects_datasets_and_tracking(
    tmp_path, network_inputs, small_limits
):
    path = write_raster(tmp_path / "a.tif", draw_boxes())
    psyolo.predict("stub", path, tmp_path / "out")
    picture = read_image(tmp_path / "out/a.jpg").astype(int)
    assert picture.shape == (150, 200, 3)
    assert picture[112, 45].min() > 240 and picture[80, 150].max() < 60
    assert np.ptp(picture[98:102, 45], axis=1).max() > 50  # the colored top edge of the largest box
    with pytest.raises(UserError, match="`save` yolo is not available"):
        psyolo.predict("stub", path, tmp_path / "yolo", save=["yolo"])
    with pytest.raises(UserError, match="`track` is not available"):
        psyolo.predict("stub", path, tmp_path / "tracks", track=True)


@pytest.mark.parametrize(
    ("dtype", "band_count", "intensity_range", "profile"),
    [
        ("uint16", 5, (10, 200, (5, 1, 2)), {"interleave": "band"}),
        ("float32", 1, (10, 200), {"nodata": 7}),
        ("int16", 3, (10, 200), {"compress": "deflate"}),
        ("uint8", 1, None, {"photometric": "miniswhite"}),
    ],
)
def test_window_equals_crop_of_whole_image(tmp_path, dtype, band_count, intensity_range, profile):
    samples = np.random.default_rng(0).integers(0, 255, (band_count, 40, 50)).astype(dtype)
    path = write_raster(tmp_path / "a.tif", samples, **profile)
    with open_raster(path) as raster:
        image, _ = raster.read_window((5, 10, 45, 30), intensity_range)
    np.testing.assert_array_equal(image, read_image(path, intensity_range)[10:30, 5:45])


def test_overlapping_rasters_count_objects_once(tmp_path, network_inputs, small_limits):
    shifted = UTM | {"transform": Affine(0.1, 0, 350_006, 0, -0.1, 6_300_000)}
    write_raster(tmp_path / "a.tif", draw_boxes(), **UTM)
    write_raster(tmp_path / "b.tif", draw_boxes((460, 300))[..., 60:], **shifted)
    psyolo.predict("stub", tmp_path, tmp_path / "out", save=["geojson"])
    source_counts = [len(feature["properties"]["sources"]) for feature in read_features(tmp_path / "out")]
    assert sorted(source_counts) == [1, 2, 2, 2]


def test_other_files_are_not_opened(tmp_path):
    path, overview_path = write_raster(tmp_path / "a.tif", draw_boxes(), **UTM), tmp_path / "b.tif"
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(np.zeros((300, 400), np.uint8))
    assert (tmp_path / "a.tif.msk").exists()
    with open_raster(path) as raster:
        assert raster.read_window((0, 0, 9, 9), None)[1].all()
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(overview_path))
    with pytest.raises(UserError, match="external overview"), open_raster(path):
        pass


@pytest.mark.parametrize(
    ("profile", "options", "message"),
    [
        ({}, {}, "no embedded transform and CRS"),
        (UTM | {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, {}, "CRS is local"),
        (UTM | {"crs": "EPSG:4326"}, {}, "outside the range"),
        (UTM, {"camera_height": 30}, "`camera_height` has no effect"),
        (UTM, {"camera_height": -1}, "positive number"),
    ],
)
def test_unusable_input_is_rejected_before_model_is_loaded(tmp_path, profile, options, message):
    path = write_raster(tmp_path / "a.tif", draw_boxes(), **profile)
    with pytest.raises(UserError, match=message):
        psyolo.predict("missing weights", path, tmp_path / "out", save=["geojson"], **options)


def test_overlapping_photos_are_aligned_by_image_features(tmp_path, network_inputs):
    noise = np.random.default_rng(0).integers(0, 120, (60, 90), np.uint8)
    ground = cv2.resize(noise, (360, 240), interpolation=cv2.INTER_LINEAR)[..., None].repeat(3, 2)
    for left in (150, 175, 200):
        ground[100:130, left : left + 15] = 255
    height = 0.1 * 24 * 400 / 43.267  # 10 cm per pixel
    write_photo(tmp_path / "a.jpg", ground[:, :320])
    position = convert_to_positions(np.array([4, 6.0]), ORIGIN)  # 6 m of GPS error
    write_photo(tmp_path / "b.jpg", ground[::-1, :39:-1], position, GimbalYawDegree=180)
    write_photo(tmp_path / "c.jpg", ground, position=())
    [error] = psyolo.predict("stub", tmp_path, tmp_path / "out", save=["geojson"], camera_height=height)
    assert "c.jpg cannot be georeferenced" in error
    features = read_features(tmp_path / "out")
    assert [feature["properties"]["sources"] for feature in features] == [["a.jpg", "b.jpg"]] * 3
    rings = np.array([feature["geometry"]["coordinates"][0][:4] for feature in features])
    centers = sorted(convert_to_offsets(rings, ORIGIN).mean(1).tolist())
    np.testing.assert_allclose(centers, [[-0.25, 0.5], [2.25, 0.5], [4.75, 0.5]], atol=0.2)


def test_inputs_without_objects_give_empty_collection(tmp_path, network_inputs):
    write_raster(tmp_path / "a.tif", np.zeros((3, 200, 200), np.uint8), nodata=0, **UTM)
    write_photo(tmp_path / "b.jpg", np.zeros((60, 80, 3), np.uint8))
    assert psyolo.predict("stub", tmp_path, tmp_path / "out", save=["geojson"]) == []
    assert read_features(tmp_path / "out") == []


def test_corrupt_photo_and_photo_with_zero_gimbal_angles_are_each_reported_once(tmp_path, network_inputs):
    image = np.zeros((60, 80, 3), np.uint8)
    image[45:55, 30:40] = 255
    write_photo(tmp_path / "a.jpg", image)
    write_photo(tmp_path / "b.jpg", image, GimbalPitchDegree=0)
    (tmp_path / "c.jpg").write_bytes(b"corrupt")
    errors = psyolo.predict("stub", tmp_path, tmp_path / "out", save="geojson", camera_height=np.float32(30))
    assert len(errors) == 2
    assert "gimbal angles are all 0" in errors[0] and "c.jpg is not a readable image" in errors[1]
    [feature] = read_features(tmp_path / "out")
    assert (feature["properties"]["sources"], feature["properties"]["camera_height"]) == (["a.jpg"], 30)


def test_corrupt_raster_is_reported_and_others_are_detected(tmp_path, network_inputs):
    paths = [
        write_raster(tmp_path / name, draw_boxes(), compress="deflate", **UTM) for name in ("a.tif", "b.tif")
    ]
    paths[0].write_bytes(paths[0].read_bytes()[:-200] + b"\xff" * 200)
    [error] = psyolo.predict("stub", tmp_path, tmp_path / "out", save=["geojson"])
    assert "a.tif is not a readable image" in error
    assert [feature["properties"]["source"] for feature in read_features(tmp_path / "out")] == ["b.tif"] * 4
