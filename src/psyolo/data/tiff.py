"""TIFF decoding with tifffile: any compression, sample format and band layout."""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from psyolo.errors import UserError
from psyolo.utils.text import format_count

if TYPE_CHECKING:
    from tifffile import TiffPage

log = logging.getLogger(__name__)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
Bands = tuple[int, ...]  # one or three band numbers, from 1
_MAX_PAGE_BYTES = 2_100_000_000
_COMMON_NO_DATA_VALUES = (-9999, -32768)


@contextmanager
def open_pages(path: Path) -> Iterator[list["TiffPage"]]:
    """Provide the pages of `path`, without overviews and masks. Errors in the block become UserError."""
    import tifffile

    def filter_record(record: logging.LogRecord) -> bool:
        # tifffile warns about GDAL's usual no-data value for float32. `_convert_to_float` parses that tag.
        return "GDAL_NODATA" not in record.getMessage()

    tifffile.logger().addFilter(filter_record)
    try:
        with tifffile.TiffFile(path) as file:
            pages = [page.aspage() for page in file.pages]
            yield [page for page in pages if not (page.is_reduced or page.is_mask)] or [pages[0]]
    except (UserError, MemoryError):
        raise
    except Exception as error:  # tifffile and each codec have their own exception types
        raise UserError(f"{path} is not a readable image ({error}). Replace or remove it.") from None
    finally:
        tifffile.logger().removeFilter(filter_record)


def get_orientation(page: "TiffPage") -> int:
    """Return the EXIF orientation of `page`, from 1 to 8."""
    orientation = page.tags.valueof("Orientation")
    return int(orientation) if orientation in range(1, 9) else 1


def has_high_bit_depth(page: "TiffPage") -> bool:
    """Return whether `decode_page` returns values that need an intensity range."""
    return page.dtype not in (np.uint8, np.bool_) and page.photometric != 3  # a palette has 8-bit colors


def decode_page(page: "TiffPage", bands: Bands | None, path: Path) -> np.ndarray:
    """Return `page` upright, as [height, width, 1 or 3]: uint8, uint16, or float32 with NaN for no data.

    `bands` defaults to the first three, or to the first if there are fewer.
    """
    if max(page.nbytes, math.prod(page.chunks) * page.bitspersample // 8) > _MAX_PAGE_BYTES:
        raise UserError(f"{path} exceeds {_MAX_PAGE_BYTES / 1e9} GB when decoded. Split it into tiles.")
    check_page(page, path)
    # The axes are (planar bands, depth, height, width, interleaved bands); one of the band axes has size 1.
    samples = page.asarray(squeeze=False)[:, 0].transpose(1, 2, 0, 3)
    image = convert_samples(samples.reshape(*samples.shape[:2], -1), page, bands, path)
    return np.ascontiguousarray(_apply_orientation(image, get_orientation(page)))


def check_page(page: "TiffPage", path: Path) -> None:
    """Raise an error if `page` is truncated or has unsupported samples. Call this within `open_pages`."""
    if page.imagedepth > 1 or page.dtype is None or page.dtype.kind == "c":
        raise UserError(f"{path} has volumetric or complex samples, which are not supported.")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > page.parent.filehandle.size:
        raise ValueError("it is truncated")


def convert_samples(samples: np.ndarray, page: "TiffPage", bands: Bands | None, path: Path) -> np.ndarray:
    """Convert `samples` [height, width, bands] of `page`, or of a window of it, as `decode_page` does."""
    image = _convert_color_space(samples, page, path)
    band_count = image.shape[2]
    selected_bands = bands or ((1, 2, 3) if band_count >= 3 else (1,))
    if max(selected_bands) > band_count:
        raise UserError(
            f"{path} has {format_count(band_count, 'band')}, but `bands` needs {max(selected_bands)}."
        )
    if bands or band_count > 3:
        _log_bands(band_count, selected_bands)
    if selected_bands != tuple(range(1, band_count + 1)):
        image = image[..., np.subtract(selected_bands, 1)]
    return image if image.dtype in (np.uint8, np.uint16) else _convert_to_float(image, page)


def format_bands(bands: Bands) -> str:
    """Return a clause that names `bands` and their colors."""
    if len(bands) == 1:
        return f"band {bands[0]} is read as gray"
    return "bands {}, {} and {} are read as red, green and blue".format(*bands)


@functools.cache  # logs each message once
def _log_bands(band_count: int, bands: Bands) -> None:
    log.info(f"In TIFF files of {format_count(band_count, 'band')}, {format_bands(bands)} (`bands`).")


def _convert_color_space(image: np.ndarray, page: "TiffPage", path: Path) -> np.ndarray:
    """Convert `image` [height, width, samples] from its photometric interpretation to gray or RGB bands."""
    from tifffile import PHOTOMETRIC

    if page.photometric == PHOTOMETRIC.PALETTE and (colormap := page.colormap) is not None:
        colors = colormap >> 8 if colormap.max() > 255 else colormap  # some writers store 8-bit colors
        return colors.T.astype(np.uint8).take(image[..., 0], 0)
    max_value = 2**page.bitspersample - 1
    if max_value < 255:
        image, max_value = (image * (255 / max_value)).round().astype(np.uint8), 255
    match page.photometric:
        case PHOTOMETRIC.MINISWHITE if image.dtype.kind == "u":
            return max_value - image
        case PHOTOMETRIC.SEPARATED if image.shape[2] >= 4:  # CMYK
            inverse = max_value - image
            return (
                (inverse[..., :3] * (inverse[..., 3:4] / np.float32(max_value))).round().astype(image.dtype)
            )
        case PHOTOMETRIC.YCBCR if not (page.jpegtables or page.compression in (6, 7, 33007, 34892)):
            return cv2.cvtColor(image[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)  # the JPEG codec converts itself
        case PHOTOMETRIC.CIELAB if image.dtype == np.uint8:  # a and b are signed
            return cv2.cvtColor(image[..., :3] ^ np.array([0, 128, 128], np.uint8), cv2.COLOR_Lab2RGB)
        case PHOTOMETRIC.CIELAB | PHOTOMETRIC.ICCLAB | PHOTOMETRIC.ITULAB | PHOTOMETRIC.CFA:
            raise UserError(
                f"{path} has the color space {PHOTOMETRIC(page.photometric).name}. Convert it to RGB."
            )
    return image


def _convert_to_float(image: np.ndarray, page: "TiffPage") -> np.ndarray:
    """Return `image` as float32, with NaN for infinite, extreme, declared and customary no-data values."""
    declared_value = page.tags.valueof("GDAL_NODATA", "").replace(",", ".") or "nan"
    with np.errstate(over="ignore"):
        image = image.astype(np.float32)
        no_data_values = np.array([float(declared_value), *_COMMON_NO_DATA_VALUES], np.float32)
    image[np.isin(image, no_data_values) | (np.abs(image) > 1e38)] = np.nan
    return image


def _apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    image = image.swapaxes(0, 1) if orientation >= 5 else image
    return image[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
