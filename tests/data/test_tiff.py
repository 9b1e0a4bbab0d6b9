import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from psyolo import UserError
from psyolo.data import tiff
from psyolo.data.image_io import decode_pages, measure_intensity_range, read_header, read_image, select_bands

BANDS = np.random.default_rng(0).integers(256, size=(24, 40, 5), dtype=np.uint8)
RGB = BANDS[..., :3]
RAMP = np.linspace(0, 1, 64)[None].repeat(48, 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


@pytest.mark.parametrize(
    "compression", [None, "lzw", "deflate", "packbits", "zstd", "lzma", "lerc", "jpeg2000"]
)
@pytest.mark.parametrize("options", [{}, {"tile": (16, 16), "bigtiff": True, "byteorder": ">"}])
def test_lossless_compression_decodes_exactly(path, compression, options):
    tifffile.imwrite(path, RGB, compression=compression, **options)
    assert np.array_equal(read_image(path), RGB)


@pytest.mark.parametrize(
    ("mode", "compression"), [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("YCbCr", "raw"), ("LAB", "raw")]
)
def test_color_space_decodes_to_rgb(path, mode, compression):
    Image.new("RGB", (32, 16), (200, 100, 50)).convert(mode).save(path, compression=compression)
    assert np.abs(read_image(path) - np.array([200, 100, 50])).max() <= 4


def test_min_is_white_is_inverted(path):
    tifffile.imwrite(path, RGB[..., 0], photometric="miniswhite")
    assert np.array_equal(read_image(path)[..., 1], 255 - RGB[..., 0])


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize(("layout", "axes"), [("contig", (0, 1, 2)), ("separate", (2, 0, 1))])
def test_16_bit_bands_decode_equally_in_any_layout(path, photometric, layout, axes):
    tifffile.imwrite(path, RGB.transpose(axes) * np.uint16(16), photometric=photometric, planarconfig=layout)
    assert read_header(path) == (40, 24, True, 1, 1)
    assert np.array_equal(read_image(path, (0, 4080)), RGB)


@pytest.mark.parametrize(
    ("dtype", "bit_count", "black", "white"),
    [
        ("uint16", 12, 1000, 3000),
        ("uint16", 14, 7000, 8000),
        ("int16", None, -2000, 4000),
        ("int32", None, 70_000, 90_000),
        ("float16", None, -8, 40),
        ("float32", None, -12.5, 36.5),
        ("float64", None, 0, 0.25),
    ],
)
def test_thermal_values_are_scaled_by_measured_range(path, dtype, bit_count, black, white):
    tifffile.imwrite(path, (black + RAMP * (white - black)).astype(dtype), bitspersample=bit_count)
    assert read_header(path).is_16_bit and measure_intensity_range([path]) == (black, white)
    assert np.abs(read_image(path, (black, white)) - 255 * RAMP[..., None]).max() < 1
    for empty_range in (None, select_bands(None, [1])):
        with pytest.raises(UserError, match="more than 8 bits"):
            read_image(path, empty_range)


@pytest.mark.parametrize(
    ("value", "tag"),
    [(np.nan, "nan"), (-9999, None), (-500, "-500"), (-3.4028235e38, "-3.40282346638529e+38")],
)
def test_no_data_is_black_and_excluded_from_range(path, value, tag, caplog):
    image = (10 + 20 * RAMP).astype(np.float32)
    image[:20] = value
    tifffile.imwrite(path, image, extratags=[(42113, "s", 0, tag)] if tag else [])
    assert measure_intensity_range([path]) == (10, 30)
    assert not read_image(path, (10, 30))[:20].any() and not caplog.text


def test_bands_are_selected_and_logged(path, caplog):
    caplog.set_level("INFO")
    tiff._log_bands.cache_clear()
    tifffile.imwrite(path, BANDS, photometric="minisblack", planarconfig="contig")
    assert np.array_equal(read_image(path), RGB)
    assert "of 5 bands, bands 1, 2 and 3 are read as red, green and blue" in caplog.text
    assert np.array_equal(read_image(path, measure_intensity_range([], [5, 3, 2])), BANDS[..., [4, 2, 1]])
    assert np.array_equal(read_image(path, select_bands(None, [4])), BANDS[..., [3, 3, 3]])
    assert "band 4 is read as gray" in caplog.text
    with pytest.raises(UserError, match="has 5 bands, but `bands` needs 6"):
        read_image(path, select_bands(None, [6]))


def test_intensity_range_is_measured_on_selected_bands(path):
    image = np.dstack([1000 * band + 100 * RAMP for band in range(1, 6)]).astype(np.uint16)
    tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig")
    assert measure_intensity_range([path], [5]) == (5000, 5100, (5,))


@pytest.mark.parametrize("bands", [[], [1, 2], [0]])
def test_invalid_bands_are_rejected(bands):
    with pytest.raises(UserError, match="one or three band numbers"):
        select_bands(None, bands)


def test_pages_exclude_overviews_and_georeferencing_prints_nothing(path, capfd, caplog):
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB, extratags=[(33550, "d", 3, (0.1, 0.1, 0))])
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB[:10])
    assert read_header(path).page_count == 2 and np.array_equal(read_image(path), RGB)
    assert [page.shape for page in decode_pages(path, None)] == [(24, 40, 3), (10, 40, 3)]
    assert capfd.readouterr() == ("", "") and not caplog.text


def test_truncated_compressed_data_is_rejected(path):
    tifffile.imwrite(path, RGB, compression="lzw")
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(UserError, match="truncated"):
        read_image(path)
