import numpy as np
import pytest

from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.data.transforms.albumentations import WeatherAugmentedImages
from psyolo.data.transforms.weather import WEATHER
from tests.support.dataset_writers import AnnotatedImage, write_yolo_dataset


@pytest.mark.parametrize("weather", WEATHER)
def test_weather_augmentation_changes_pixels_but_not_boxes(weather, synthetic_dataset):
    cache = ImageCache(read_split(synthetic_dataset, "train"), 320)

    def draw_sample(transforms):
        config = AugmentConfig(transforms=transforms, hue=0, saturation=0, value=0, flip=0)
        image = np.empty((320, 320, 3), np.uint8)
        return image, Augmenter(cache, config)(0, np.random.default_rng(0), image, mosaic=True)[0]

    (clear_image, clear_boxes), (image, boxes) = draw_sample({}), draw_sample({weather: 1})
    assert len(boxes) and np.array_equal(boxes, clear_boxes)
    assert np.abs(image.astype(int) - clear_image).mean() > 5
    assert np.corrcoef(image.ravel(), clear_image.ravel())[0, 1] > 0.4
    assert np.array_equal(image, draw_sample({weather: 1})[0])


@pytest.mark.parametrize("weather", WEATHER)
@pytest.mark.parametrize("size", [(200, 150), (30, 600)])
def test_evaluation_weather_is_independent_of_access_order(weather, size, tmp_path):
    images = [AnnotatedImage(stem, *size, [("car", 1, 1, 5, 5, False)]) for stem in "ab"]
    split = read_split(write_yolo_dataset(tmp_path, {"val": images}), "val")
    forward, backward = (WeatherAugmentedImages(split, 96, None, weather) for _ in range(2))
    assert all(map(np.array_equal, [forward[0], forward[1]], [backward[1], backward[0]][::-1]))
    assert not np.array_equal(forward[0], ImageCache(split, 96)[0])
