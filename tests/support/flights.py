"""Drone photos with a pose, and simulated flights over known objects."""

import functools
import itertools

import numpy as np
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.geodesy import convert_to_positions
from psyolo.inference.georeferencing.views import ImageFeatures, View
from tests.support.factories import make_detections

ORIGIN = np.array([-70.5, -33.4])
IMAGE_SIZE, FOCAL_LENGTH, HEIGHT = (4000, 3000), 2800, 50


def write_photo(path, image, position=ORIGIN, orientation=1, exif_fields=(), **xmp_fields):
    """Write a JPEG with DJI's tags: 24 mm, nadir and 50 m high by default. A field of None is left out."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base.FocalLengthIn35mmFilm: 24} | dict(exif_fields))
    for tag, degrees, hemispheres in zip((4, 2), position, ("EW", "NS"), strict=False):
        minutes, seconds = divmod(abs(float(degrees)) * 3600, 60)
        tags = {tag - 1: hemispheres[int(degrees < 0)], tag: (*divmod(minutes, 60), seconds)}
        exif.get_ifd(ExifTags.IFD.GPSInfo).update(tags)
    defaults = {"RelativeAltitude": HEIGHT, "GimbalYawDegree": 0, "GimbalPitchDegree": -90}
    fields = defaults | {"GimbalRollDegree": 0} | xmp_fields
    attributes = " ".join(
        f'drone-dji:{name}="{value}"' for name, value in fields.items() if value is not None
    )
    Image.fromarray(image).save(path, exif=exif, xmp=f"<rdf:Description {attributes}/>".encode(), quality=92)
    return path


def project_to_pixels(points, camera, angles, focal_length=FOCAL_LENGTH, image_size=IMAGE_SIZE):
    """Project (east, north, up) `points` into a `camera` there, with (yaw, pitch, roll) `angles`."""
    east, north, up = np.moveaxis(points - camera, -1, 0)
    rotation = Rotation.from_euler("ZYX", angles, degrees=True).as_matrix()
    forward, right, down = np.moveaxis(np.stack([north, east, -up], -1) @ rotation, -1, 0)
    return np.stack([right, down], -1) / forward[..., None] * focal_length + np.divide(image_size, 2)


def simulate_flight(seed, line_count=3, photos_per_line=5, recall=0.9, feature_count=300, yaw_errors=()):
    """Return views of a parking lot, the car index of each box, and the car centers.

    Cars are 2.5 m apart and 1.4 m high. Photos overlap by 70% and 60%. The standard deviations of the pose
    errors are 1.5 m per axis, 3 degrees of yaw and 1 degree of tilt, and the height is off by 4%. A photo
    has about `feature_count` features, of which a fifth are outliers. `yaw_errors` adds degrees by photo.
    """
    rng = np.random.default_rng(seed)
    extent = np.array([28 * line_count, 16 * photos_per_line])
    spaces = np.array(list(itertools.product(np.arange(-14, extent[0], 2.5), np.arange(-8, extent[1], 8))))
    cars = spaces[rng.random(len(spaces)) < 0.7]
    cars += rng.normal(0, 0.1, cars.shape)
    car_corners = np.c_[cars, np.zeros(len(cars))][:, None] + list(
        itertools.product((-0.9, 0.9), (-2.2, 2.2), (0.4, 1.4))
    )
    landmark_count = round(feature_count * (extent + 80).prod() / (71 * 54))
    landmarks = np.c_[rng.uniform(-40, extent + 40, (landmark_count, 2)), np.zeros(landmark_count)]
    descriptors = rng.integers(0, 255, (landmark_count, 128), np.uint8)
    views, car_indices = [], []
    for index, (line, step) in enumerate(itertools.product(range(line_count), range(photos_per_line))):
        camera, yaw = np.array([28 * line, 16 * step, HEIGHT]), 180 * (line % 2)
        angles = (yaw + rng.normal(0, 3), -90 + rng.normal(0, 1), 0)
        pixels = project_to_pixels(car_corners, camera, angles)
        full_boxes = np.hstack([pixels.min(1), pixels.max(1)]) + rng.normal(0, 4, (len(cars), 4))
        boxes = full_boxes.clip(0, IMAGE_SIZE * 2)
        visible_fractions = ((boxes[:, 2:] - boxes[:, :2]) / (full_boxes[:, 2:] - full_boxes[:, :2])).prod(1)
        detected = np.flatnonzero((visible_fractions > 0.3) & (rng.random(len(cars)) < recall))
        labels = (rng.random(len(detected)) < 0.1).astype(int)  # a car mistaken for a van
        detections = make_detections(boxes[detected], rng.uniform(0.3, 1, len(detected)), labels)

        pixels = project_to_pixels(landmarks, camera, angles)
        is_visible = ((pixels > 0) & (pixels < IMAGE_SIZE)).all(1)
        pixels = pixels[is_visible] + rng.normal(0, 3, (is_visible.sum(), 2))
        is_outlier = rng.random(len(pixels)) < 0.2
        pixels[is_outlier] = rng.uniform(0, IMAGE_SIZE, (is_outlier.sum(), 2))
        load_features = functools.partial(ImageFeatures, pixels, descriptors[is_visible])

        position = convert_to_positions(camera[:2] + rng.normal(0, 1.5, 2), ORIGIN)
        recorded_yaw = yaw + dict(yaw_errors).get(index, 0)
        pose = CameraPose(position, HEIGHT * 1.04, recorded_yaw, -90, 0, FOCAL_LENGTH, IMAGE_SIZE)
        views.append(View(f"{index}.jpg", IMAGE_SIZE, pose, detections, load_features))
        car_indices.append(detected)
    return views, np.concatenate(car_indices), cars
