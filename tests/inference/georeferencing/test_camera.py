import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags
from rasterio.warp import transform

from psyolo.data.image_io import read_image
from psyolo.errors import UserError
from psyolo.inference.georeferencing.camera import CameraPose, read_camera_pose
from psyolo.inference.georeferencing.geodesy import convert_to_offsets, convert_to_positions
from tests.support.flights import ORIGIN, project_to_pixels, write_photo

BLACK_IMAGE = np.zeros((60, 80, 3), np.uint8)


@pytest.mark.parametrize("origin", [(-92, 46.8), (151.2, -33.9), (179.9995, 70), (0, 0)])
def test_local_offsets_match_azimuthal_equidistant_projection(origin):
    offsets, crs = np.array([[120.0, -80], [-60, 150]]), "+proj=aeqd +lon_0={} +lat_0={} +datum=WGS84"
    expected = np.transpose(transform(crs.format(*origin), "EPSG:4326", *offsets.T))
    np.testing.assert_allclose(convert_to_offsets(expected, np.array(origin)), offsets, atol=0.01)
    positions = convert_to_positions(offsets, np.array(origin))
    np.testing.assert_allclose(convert_to_offsets(positions, np.array(origin)), offsets, atol=1e-6)


@given(st.floats(-180, 180), st.floats(-100, -50), st.floats(-180, 180))
def test_projection_inverts_rotation_matrix_camera(yaw, pitch, roll):
    pixels = np.array([[0.0, 0], [400, 10], [150, 300]])
    offsets = CameraPose(ORIGIN, 40, yaw, pitch, roll, 500, (400, 300)).project_pixels(pixels)
    points, camera = np.c_[offsets, np.zeros(3)], np.array([0, 0, 40])
    projected = project_to_pixels(points, camera, (yaw, pitch, roll), 500, (400, 300))
    np.testing.assert_allclose(projected, pixels, atol=1e-6)


def test_worked_examples_of_nadir_and_oblique_views():
    heading_east = CameraPose(ORIGIN, 50, 90, -90, 0, 100, (200, 100))
    top_and_right = np.array([[100, 0], [200, 50]])
    np.testing.assert_allclose(heading_east.project_pixels(top_and_right), [[25, 0], [0, -50]], atol=1e-9)
    level = CameraPose(ORIGIN, 50, 0, 0, 0, 100, (200, 200))
    offsets = level.project_pixels(np.array([[100, 200], [100, 110], [100, 100], [100, 0]]))
    np.testing.assert_allclose(offsets, [[0, 50], *np.full((3, 2), np.nan)], atol=1e-9)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_does_not_move_ground_position(tmp_path, orientation):
    image = BLACK_IMAGE.copy()
    image[8:16, 56:64] = 255
    path = write_photo(tmp_path / "a.jpg", image, orientation=orientation)
    center = np.argwhere(read_image(path)[..., 0] > 127).mean(0)[::-1] + 0.5
    meters_per_pixel = 50 / (24 * 100 / 43.267)
    expected = np.multiply([20, 18], meters_per_pixel)
    np.testing.assert_allclose(read_camera_pose(path).project_pixels(center), expected, atol=0.01)


@pytest.mark.parametrize("position", [(-70.5, -33.4), (151.21, 12.003)])
def test_pose_of_resized_wide_crop(tmp_path, position):
    fields = {ExifTags.Base.ExifImageWidth: 4000, ExifTags.Base.ExifImageHeight: 2250}
    path = write_photo(tmp_path / "a.jpg", BLACK_IMAGE[:45], position, 1, fields, GimbalYawDegree="+45.50")
    pose = read_camera_pose(path)
    np.testing.assert_allclose(pose.position, position, atol=1e-8)
    assert (pose.height, pose.yaw, pose.pitch, pose.roll) == (50, 45.5, -90, 0)
    assert pose.focal_length == pytest.approx(24 * 100 / 43.267, 1e-4)  # the diagonal of 80x60
    assert read_camera_pose(path, camera_height=12).height == 12


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"position": ()}, "no GPS position"),
        ({"position": (0, 0)}, "not usable"),
        ({"GimbalYawDegree": None}, "no numeric GimbalYawDegree"),
        ({"GimbalPitchDegree": "&entity;"}, "no numeric GimbalPitchDegree"),
        ({"RelativeAltitude": None}, "RelativeAltitude. Set `camera_height`"),
        ({"RelativeAltitude": -3}, "-3 m. Set `camera_height`"),
        ({"exif_fields": {ExifTags.Base.FocalLengthIn35mmFilm: 0}}, "FocalLengthIn35mmFilm"),
        ({"exif_fields": {ExifTags.Base.DigitalZoomRatio: 2}}, "DigitalZoomRatio is 2"),
        ({"exif_fields": {ExifTags.Base.ExifImageWidth: 100}}, "crop or rotation"),
    ],
)
def test_unusable_pose_names_cause(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        read_camera_pose(write_photo(tmp_path / "a.jpg", BLACK_IMAGE, **fields))
