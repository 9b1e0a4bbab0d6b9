"""Augmentation settings, and the registry of custom transforms."""

from dataclasses import field
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from psyolo.utils.config import ALLOW_AUTO, Fraction, config_dataclass
from psyolo.utils.registry import Registry

TRANSFORMS = Registry("transform")  # () -> an albumentations transform


@config_dataclass
class AugmentConfig:
    """Augmentation of training samples. The defaults are the paper's recipe."""

    mosaic: Fraction = 1.0
    """Probability that a sample is a mosaic of four images"""
    close_mosaic: NonNegativeInt = 10
    """Number of final epochs without mosaic"""
    crop: Annotated[int, Field(ge=64, le=8192, multiple_of=32), ALLOW_AUTO] | None = None
    """Side in pixels of the crops around random objects; auto fits the objects, null uses whole images"""
    crops_per_image: PositiveInt = 4
    """Number of crops per image and epoch, when training on crops"""
    crop_balance: Fraction = 0.0
    """Oversample crops of the classes that appear in less than this fraction of the images"""
    zoom: Annotated[float, Field(ge=0, lt=1), ALLOW_AUTO] = 0.5
    """Scale images by a random factor from 1 - zoom to 1 + zoom; auto fits the smallest objects"""
    shift: Fraction = 0.1
    """Maximum random translation, as a fraction of the sample size"""
    hue: Annotated[float, Field(ge=0, le=0.4)] = 0.015  # a larger gain would overflow uint8
    """Multiply the hue by a random factor from 1 - hue to 1 + hue"""
    saturation: Fraction = 0.7
    """Multiply the saturation by a random factor from 1 - saturation to 1 + saturation"""
    value: Fraction = 0.4
    """Multiply the brightness (HSV value) by a random factor from 1 - value to 1 + value"""
    flip: Fraction = 0.5
    """Probability of a horizontal flip"""
    transforms: dict[str, Fraction] = field(
        default_factory=lambda: {"Blur": 0.01, "MedianBlur": 0.01, "ToGray": 0.01, "CLAHE": 0.01}
    )
    """Probability of each albumentations, weather or custom transform by name, as a JSON object"""

    @model_validator(mode="after")
    def _check_crop_excludes_mosaic(self) -> Self:
        if self.crop and self.mosaic:
            raise ValueError(f"crops replace mosaics, so set `augment.mosaic` to 0, not {self.mosaic:g}")
        return self
