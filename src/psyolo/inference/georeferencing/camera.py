"""A drone photo's camera pose from its EXIF and XMP data, and the projection of pixels onto flat ground."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from psyolo.data.image_io import read_header
from psyolo.errors import UserError
from psyolo.inference.georeferencing.geodesy import convert_to_positions

MIN_DEPRESSION_DEGREES = 10  # of a ray; there, a pitch error of 1 degree moves its ground point by 10%
_FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # in mm
_MAX_SENSOR_ASPECT_RATIO = 1.55  # a wider photo is a crop of a 4:3 sensor
_GIMBAL_TAGS = ("GimbalYawDegree", "GimbalPitchDegree", "GimbalRollDegree")


@dataclass(frozen=True)
class CameraPose:
    """A pinhole camera above a horizontal plane."""

    position: np.ndarray  # longitude and latitude
    height: float  # above the ground, in meters
    yaw: float  # in degrees, clockwise from north
    pitch: float  # in degrees above the horizon: -90 is nadir
    roll: float  # in degrees, positive with the right side down
    focal_length: float  # in pixels
    image_size: tuple[int, int]  # width and height, after applying the orientation
    orientation: int = 1  # EXIF

    def locate_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the longitude and latitude [..., 2] of xy `pixels` [..., 2], or NaN near the horizon."""
        return convert_to_positions(self.project_pixels(pixels), self.position)

    def project_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Like `locate_pixels`, in meters east and north of the camera."""
        x, y = np.moveaxis((pixels - np.divide(self.image_size, 2)) / self.focal_length, -1, 0)
        # The gimbal angles describe the sensor, so undo the EXIF orientation.
        x, y = -x if self.orientation in (2, 3, 6, 7) else x, -y if self.orientation in (3, 4, 7, 8) else y
        right, down = (y, x) if self.orientation >= 5 else (x, y)
        right, down = _rotate_vectors(right, down, self.roll)
        down, forward = _rotate_vectors(down, np.ones_like(down), self.pitch)
        north, east = _rotate_vectors(forward, right, self.yaw)
        is_steep = down > math.tan(math.radians(MIN_DEPRESSION_DEGREES)) * np.hypot(east, north)
        return np.stack([east, north], -1) * (self.height / np.where(is_steep, down, np.nan))[..., None]


def _rotate_vectors(x: np.ndarray, y: np.ndarray, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Rotate from the x axis toward the y axis."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cosine * x - sine * y, sine * x + cosine * y


def read_camera_pose(path: Path, camera_height: float | None = None) -> CameraPose:
    """Read the pose of the photo at `path`. `camera_height`, in meters, replaces its relative altitude."""
    header = read_header(path)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            exif, xmp, stored_size = image.getexif(), image.info.get("xmp", b""), image.size
            gps_tags, exif_tags = exif.get_ifd(ExifTags.IFD.GPSInfo), exif.get_ifd(ExifTags.IFD.Exif)
        position = _parse_position(gps_tags)
        yaw, pitch, roll = (_parse_xmp_number(xmp, name) for name in _GIMBAL_TAGS)
        if yaw == pitch == roll == 0:  # projected as a horizontal view, every box would be misplaced
            raise ValueError("its gimbal angles are all 0, so they were not recorded")
        focal_length = _compute_focal_length(exif_tags, *stored_size)
        height = camera_height or _parse_xmp_number(xmp, "RelativeAltitude", ". Set `camera_height`")
        if height <= 0:
            raise ValueError(f"its RelativeAltitude is {height:g} m. Set `camera_height`")
    except Exception as error:  # Pillow raises many exception types for corrupt tags
        raise UserError(f"{path} cannot be georeferenced: {error}.") from None
    return CameraPose(position, float(height), yaw, pitch, roll, focal_length, header[:2], header.orientation)


def _parse_position(tags: Mapping[int, Any]) -> np.ndarray:
    def parse_degrees(name: str, signs: Mapping[str, int]) -> float:
        parts, hemisphere = tags.get(ExifTags.GPS[name]), tags.get(ExifTags.GPS[f"{name}Ref"], "")
        if parts is None or hemisphere not in signs:
            raise ValueError("its EXIF data has no GPS position")
        return signs[hemisphere] * sum(float(part) / 60**index for index, part in enumerate(parts))

    longitude = parse_degrees("GPSLongitude", {"E": 1, "W": -1})
    latitude = parse_degrees("GPSLatitude", {"N": 1, "S": -1})
    # Without a satellite fix, cameras write zeros.
    if not (abs(longitude) <= 180 and abs(latitude) < 89.9) or longitude == latitude == 0:
        raise ValueError(f"its GPS position (longitude {longitude:g}, latitude {latitude:g}) is not usable")
    return np.array([longitude, latitude])


def _parse_xmp_number(xmp: bytes, name: str, hint: str = "") -> float:
    """Return the attribute or element `name`. No XML parser runs, so no entity is ever resolved."""
    pattern = rf""":{name}(?:\s*=\s*["']|>)\s*([-+]?\d{{1,6}}(?:\.\d+)?)\s*["'<]"""
    if match := re.search(pattern.encode(), xmp):
        return float(match[1])
    raise ValueError(f"its XMP data has no numeric {name}{hint}")


def _compute_focal_length(tags: Mapping[int, Any], width: int, height: int) -> float:
    """Return the focal length in pixels of a photo stored at this size, which may have been resized."""
    equivalent_length = tags.get(ExifTags.Base.FocalLengthIn35mmFilm, 0)
    if not equivalent_length > 0:
        raise ValueError("its EXIF data has no FocalLengthIn35mmFilm")
    if (zoom_ratio := float(tags.get(ExifTags.Base.DigitalZoomRatio, 1))) > 1:
        raise ValueError(f"its DigitalZoomRatio is {zoom_ratio:g}, so its focal length is ambiguous")
    original_width = tags.get(ExifTags.Base.ExifImageWidth) or width
    original_height = tags.get(ExifTags.Base.ExifImageHeight) or height
    if height > width or not math.isclose(width / height, original_width / original_height, rel_tol=0.01):
        raise ValueError(f"its size of {width}x{height} indicates a crop or rotation. Use the original photo")
    sensor_height = height if width / height <= _MAX_SENSOR_ASPECT_RATIO else width * 3 / 4
    return float(equivalent_length) * math.hypot(width, sensor_height) / _FULL_FRAME_DIAGONAL
