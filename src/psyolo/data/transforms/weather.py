"""Rain, fog and snow, each a sequence of albumentations transforms."""

from typing import Any

TransformSpec = tuple[str, dict[str, Any]]  # an albumentations class name and its arguments


def _make_haze(opacity: float) -> TransformSpec:
    """Return a transform that blends the image toward light gray."""
    contrast, brightness = (-opacity - 0.03, -opacity + 0.03), (0.8 * opacity, 0.85 * opacity)
    return "RandomBrightnessContrast", {"contrast_limit": contrast, "brightness_limit": brightness}


def _make_precipitation(**arguments: Any) -> TransformSpec:
    return "RandomRain", {"rain_type": "torrential", "blur_value": 2, **arguments}


_FOG_PATCHES = {"brightness_range": (0.1, 0.2), "contrast_range": (-0.4, -0.2), "roughness": 0.5}
_SNOWFLAKES = {"drop_length": 2, "drop_width": 2, "slant_range": (-1, 1), "drop_color": (245, 245, 250)}

# RandomFog's wide blur erases small objects, and RandomSnow turns roads violet.
WEATHER: dict[str, list[TransformSpec]] = {
    "rain": [_make_precipitation(drop_length=12, brightness_coefficient=0.8)],
    "fog": [_make_haze(0.45), ("PlasmaBrightnessContrast", _FOG_PATCHES)],
    "snow": [_make_haze(0.2), _make_precipitation(**_SNOWFLAKES, brightness_coefficient=1)],
}
