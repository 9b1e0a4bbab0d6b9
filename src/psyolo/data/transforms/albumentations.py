"""albumentations transforms, built by name and seeded per sample."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from psyolo.data.config import TRANSFORMS
from psyolo.data.image_cache import ImageCache
from psyolo.data.image_io import IntensityRange
from psyolo.data.split import Split
from psyolo.data.transforms.weather import WEATHER
from psyolo.errors import UserError, format_suggestion
from psyolo.utils.imports import disable_telemetry

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]  # RGB uint8 [H, W, 3], xyxy boxes [N, 4], labels [N]


class TransformPipeline:
    """Applies each transform named in `probabilities`, in order, to square images of `image_size`."""

    def __init__(self, probabilities: Mapping[str, float], image_size: int) -> None:
        self.probabilities = {name: probability for name, probability in probabilities.items() if probability}
        self.transforms = {name: _build_transform(name) for name in self.probabilities}
        # Run each transform once, so that one with a low probability does not first fail mid-training.
        for transform in self.transforms.values():
            _apply_transform(transform, _make_blank_sample(image_size), seed=0)

    def draw_seeds(self, rng: np.random.Generator) -> dict[str, int]:
        """Select the transforms of one sample, and return a seed for each."""
        return {name: int(rng.integers(2**31)) for name, p in self.probabilities.items() if rng.random() < p}

    def __call__(self, sample: Sample, seeds: Mapping[str, int]) -> Sample:
        """Apply the transforms in `seeds` to `sample`. Spatial ones also move, clip and drop its boxes."""
        for name, seed in seeds.items():
            sample = _apply_transform(self.transforms[name], sample, seed)
        return sample

    def draw_arguments(self, name: str, seed: int) -> Mapping[str, Any]:
        """Return the random arguments, such as a kernel size, of the image-only transform `name`."""
        _apply_transform(self.transforms[name], _make_blank_sample(16), seed)
        return self.transforms[name][0].get_applied_params()


class WeatherAugmentedImages(ImageCache):
    """Adds `weather` to each image, seeded by its file name so that metrics are comparable across runs."""

    def __init__(
        self, split: Split, image_size: int, intensity_range: IntensityRange | None, weather: str
    ) -> None:
        if weather not in WEATHER:
            raise UserError(f"Unknown weather '{weather}'. {format_suggestion(weather, WEATHER)}")
        super().__init__(split, image_size, intensity_range)
        self.transform = _build_transform(weather)

    def __getitem__(self, index: int) -> np.ndarray:
        seed = zlib.crc32(os.fsencode(self.split.get_image_path(index).stem))
        sample = super().__getitem__(index), np.zeros((0, 4)), np.zeros(0)
        return _apply_transform(self.transform, sample, seed)[0]


def _make_blank_sample(size: int) -> Sample:
    return np.zeros((size, size, 3), np.uint8), np.array([[0, 0, 9, 9]], np.float32), np.zeros(1, np.int64)


def _apply_transform(transform: Any, sample: Sample, seed: int) -> Sample:
    image, boxes, labels = sample
    transform.set_random_seed(seed)
    name, is_spatial = type(transform[0]).__name__, bool(transform.processors)
    try:
        result = transform(image=image, **({"bboxes": boxes, "labels": labels} if is_spatial else {}))
    except (ValueError, KeyError, RuntimeError) as error:
        raise UserError(f"The transform {name} failed: {error}") from error
    if (result["image"].shape, result["image"].dtype) != (image.shape, image.dtype):
        raise UserError(f"The transform {name} changes the image's size or dtype, which prevents batching.")
    if is_spatial:
        boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 4)
        labels = np.asarray(result["labels"], np.int64)
    return result["image"], boxes, labels


def _build_transform(name: str) -> Any:
    """Return a Compose of the custom, weather or albumentations transform `name`, in that precedence."""
    disable_telemetry()
    import albumentations as A

    if name in TRANSFORMS.factories:
        transform = TRANSFORMS[name]()
    elif name in WEATHER:
        return A.Compose([getattr(A, kind)(**arguments, p=1) for kind, arguments in WEATHER[name]])
    else:
        classes = {
            k: v for k, v in vars(A).items() if isinstance(v, type) and issubclass(v, A.BasicTransform)
        }
        if name not in classes:
            known_names = [*TRANSFORMS.factories, *WEATHER, *classes]
            raise UserError(f"Unknown transform '{name}'. {format_suggestion(name, known_names)}")
        try:
            transform = classes[name]()
        except (TypeError, ValueError):
            raise UserError(f"{name} needs arguments. Build it under @psyolo.register_transform.") from None
    transform.p = 1.0  # TransformPipeline applies the configured probability
    if isinstance(transform, A.ImageOnlyTransform):
        return A.Compose([transform])
    return A.Compose([transform], A.BboxParams("pascal_voc", ["labels"], clip=True))
