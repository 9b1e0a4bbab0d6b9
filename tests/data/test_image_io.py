import os

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from psyolo import UserError
from psyolo.data import image_io
from psyolo.data.image_io import compute_resized_size, measure_intensity_range, read_header, read_image
from tests.support.dataset_writers import write_file

GRADIENT = np.linspace(7000, 8000, 64).round().astype(np.uint16)[None].repeat(48, 0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_applies_to_pixels_and_header(tmp_path, orientation, suffix):
    pixels, exif, path = np.zeros((32, 64, 3), np.uint8), Image.Exif(), tmp_path / f"a.{suffix}"
    pixels[:16, :16, 0], exif[274] = 255, orientation
    Image.fromarray(pixels).save(path, exif=exif)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    assert read_header(path) == (*expected.size, False, orientation, 1)
    assert np.abs(read_image(path).astype(int) - np.asarray(expected)).mean() < 2


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGBA")),
        *((mode, "tif") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")),
        *((mode, "bmp") for mode in ("L", "P", "RGB")),
        *((mode, "JPG") for mode in ("L", "RGB", "CMYK")),
        ("RGBA", "webp"),
    ],
)
def test_color_mode_decodes_to_same_rgb_as_pillow(mode, suffix, tmp_path):
    image, path = Image.new("RGB", (32, 16), (255, 0, 51)), tmp_path / f"é 图.{suffix}"
    image.paste((0, 204, 153), (0, 0, 16, 16))
    image = image.convert(mode)
    if "A" in mode:
        image.putalpha(128)
    image.save(path, **{} if suffix == "tif" else {"lossless": True, "subsampling": 0})
    with Image.open(path) as saved:
        max_difference = np.abs(read_image(path).astype(int) - saved.convert("RGB")).max()
    assert max_difference <= (0 if suffix == "png" else 2)


def test_jpeg_with_trailing_bytes_or_preview_decodes_to_main_image(tmp_path):
    image, plain_path = Image.radial_gradient("L").convert("RGB"), tmp_path / "plain.jpg"
    image.save(plain_path)
    image.save(tmp_path / "preview.jpg", "MPO", save_all=True, append_images=[image.resize((16, 9))])
    write_file(tmp_path / "trailing.jpg", plain_path.read_bytes() + b"\0thermal\xff\xd8" * 99)
    for name in ("preview.jpg", "trailing.jpg"):
        assert np.array_equal(read_image(tmp_path / name), read_image(plain_path))


@pytest.mark.parametrize("suffix", ["jpg", "progressive.jpg", "png", "bmp", "webp", "tif"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.6, 0.97])
def test_truncated_image_is_rejected(suffix, fraction, tmp_path):
    path, pixels = tmp_path / f"a.{suffix}", np.random.default_rng(0).integers(256, size=(64, 64, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path, progressive="progressive" in suffix)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(UserError, match="is not a readable image"):
        read_image(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.png", lambda path: Image.fromarray(GRADIENT).save(path)),
        ("a.tif", lambda path: Image.fromarray(GRADIENT).save(path)),
        ("a.tif", lambda path: Image.fromarray(GRADIENT).save(path, compression="tiff_lzw")),
        ("a.tif", lambda path: Image.fromarray(GRADIENT.astype(">u2")).save(path)),
        ("a.png", lambda path: cv2.imwrite(path, np.dstack([GRADIENT] * 3))),
        ("a.png", lambda path: cv2.imwrite(path, np.dstack([GRADIENT] * 4))),
        ("a.tif", lambda path: cv2.imwrite(path, np.dstack([GRADIENT] * 3))),
    ],
)
def test_16_bit_image_is_scaled_linearly_by_intensity_range(name, save, tmp_path):
    save(path := tmp_path / name)
    assert read_header(path).is_16_bit and measure_intensity_range([path]) == (7000, 8000)
    assert np.abs(read_image(path, (7000, 8000)) - (GRADIENT[..., None] - 7000) * 0.255).max() <= 0.5


def test_16_bit_image_without_intensity_range_is_rejected(tmp_path):
    cv2.imwrite(tmp_path / "a.png", GRADIENT)
    with pytest.raises(UserError, match="more than 8 bits"):
        read_image(tmp_path / "a.png")


def test_encode_jpeg_downscales_image_above_format_limit():
    encoded = image_io.encode_jpeg(np.full((8, 70_000, 3), (200, 100, 0), np.uint8))
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert image.shape == (8, 65_500, 3) and np.abs(image - np.array([200, 100, 0])).max() <= 2


def test_unsupported_format_is_named_and_not_called_corrupt(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", "TGA")
    with pytest.raises(UserError, match="unsupported format TGA"):
        read_image(tmp_path / "a.png")


def test_intensity_range_excludes_dead_pixels_and_includes_small_hot_object(tmp_path):
    image = GRADIENT.copy()
    image[3, 3], image[9, 9], image[20:23, 20:23] = 0, 65535, 9000
    Image.fromarray(image).save(tmp_path / "a.png")
    assert measure_intensity_range([tmp_path / "a.png"]) == (7000, 9000)


@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[:4, :4], 60000), (np.s_[:, :20], 0), (np.s_[:2], np.arange(100) * 600)],
    ids=["flare", "border", "telemetry-rows"],
)
def test_intensity_range_with_outliers_keeps_contrast(region, value, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(image_io, "_warned_intensity_ranges", set())
    image = np.linspace(7000, 8000, 100).astype(np.uint16)[None].repeat(80, 0)
    Image.fromarray(image + 9000).save(tmp_path / "hot.png")
    image[region] = value
    Image.fromarray(image).save(path := tmp_path / "a.png")
    intensity_range = measure_intensity_range([path])
    assert np.ptp(read_image(path, intensity_range)[10:, 20:]) > 50 and not caplog.text
    read_image(tmp_path / "hot.png", intensity_range)
    assert "hot.png are outside the intensity range" in caplog.text


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1920, 1080), (640, 360)), ((1400, 1050), (640, 480)), ((765, 1361), (360, 640)), ((320, 1), (640, 2))],
)
def test_resized_size_is_rounded_up(size, expected):
    assert compute_resized_size(*size, 640) == expected
