"""Image decoding, EXIF orientation, intensity scaling and resizing, shared by training and inference."""

import contextlib
import logging
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from psyolo.data import tiff
from psyolo.errors import UserError
from psyolo.utils.file_io import check_file_size

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
MAX_PIXELS = 170_000_000
MAX_SIDE_LENGTH = 1_000_000
MAX_FILE_BYTES = 2_000_000_000
PAD_VALUE = 114  # the gray value of letterbox and mosaic padding
MAX_JPEG_SIDE_LENGTH = 65_500  # libjpeg's limit
# The raw values that map to 0 and 255, and optionally the TIFF bands to read. With bands, 8-bit data has the
# empty range (0, 0).
IntensityRange = tuple[float, float] | tuple[float, float, tiff.Bands]

_TRANSPOSED_ORIENTATIONS = {5, 6, 7, 8}  # EXIF orientations that swap width and height
_MAX_INTENSITY_SAMPLES = 200
_OPENCV_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "SUN", "WEBP"}
_SIZE_LIMIT_MESSAGE = (
    f"exceeds {MAX_PIXELS // 10**6} megapixels or {MAX_SIDE_LENGTH:,} pixels per side. Split it into tiles."
)
_warned_intensity_ranges: set[IntensityRange] = set()


class ImageHeader(NamedTuple):
    """The properties of an image file. The size is that after applying the EXIF orientation."""

    width: int
    height: int
    is_16_bit: bool = False  # more than 8 bits per channel, or signed
    orientation: int = 1  # EXIF, 1 to 8
    page_count: int = 1  # of a TIFF; the other fields describe its first page


def read_header(path: Path) -> ImageHeader:
    """Read the header without decoding pixels. A missing, corrupt or oversized image raises a UserError."""
    try:
        with path.open("rb") as file:
            is_tiff = file.read(4) in tiff.SIGNATURES
            header = _read_tiff_header(path) if is_tiff else _read_pillow_header(file, path)
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"There is no image at {path}.") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path} {_SIZE_LIMIT_MESSAGE}") from None
    except Exception as error:  # Pillow raises many exception types for corrupt files
        cause = "its format is not recognized" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{path} is not a readable image ({cause}). Replace or remove it.") from None
    check_image_size(header.width, header.height, str(path))
    return header


def check_image_size(width: int, height: int, name: str) -> None:
    """Raise a UserError that names `name` if the size exceeds MAX_PIXELS or MAX_SIDE_LENGTH."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_LENGTH:
        raise UserError(f"{name} {_SIZE_LIMIT_MESSAGE}")


def is_tiff_file(path: Path) -> bool:
    """Return whether the file at `path` is readable and has a TIFF signature, whatever its suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) in tiff.SIGNATURES
    return False


def _read_tiff_header(path: Path) -> ImageHeader:
    with tiff.open_pages(path) as pages:
        page, orientation = pages[0], tiff.get_orientation(pages[0])
        size = int(page.imagewidth), int(page.imagelength)
        if 0 in size:
            raise ValueError("it has no pixels")
        width, height = size[:: -1 if orientation in _TRANSPOSED_ORIENTATIONS else 1]
        return ImageHeader(width, height, tiff.has_high_bit_depth(page), orientation, len(pages))


def _read_pillow_header(file: BinaryIO, path: Path) -> ImageHeader:
    # Pillow warns about large images and corrupt metadata.
    with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
        if image.format not in _OPENCV_FORMATS:
            raise UserError(f"{path} has the unsupported format {image.format}. Convert it to PNG.")
        if image.format == "JPEG" and max(image.size) > MAX_JPEG_SIDE_LENGTH:
            raise UserError(f"{path} exceeds the JPEG limit of {MAX_JPEG_SIDE_LENGTH:,} pixels per side.")
        orientation = _read_orientation(image)
        # In a BMP, ";16" means 16 bits per pixel, not per channel.
        is_16_bit = image.mode[0] in "IF" or (";16" in str(image.tile[:1]) and image.format != "BMP")
        width, height = image.size[:: -1 if orientation in _TRANSPOSED_ORIENTATIONS else 1]
        return ImageHeader(width, height, is_16_bit, orientation)


def _read_orientation(image: Image.Image) -> int:
    """Return the orientation that OpenCV applies. `getexif` would also read XMP, and decode an entire PNG."""
    tags, orientation = Image.Exif(), None
    with contextlib.suppress(SyntaxError, struct.error, IndexError):  # OpenCV ignores corrupt EXIF data
        tags.load(image.info.get("exif", b""))
        orientation = tags.get(ExifTags.Base.Orientation)
    return int(orientation) if orientation and orientation in range(1, 9) else 1


def apply_exif_orientation(
    rows: np.ndarray, declared_size: tuple[float, float], header: ImageHeader, image: Path, label_path: Path
) -> None:
    """Rotate the xyxy columns of `rows` in place if the labeling tool ignored the EXIF orientation.

    That is the case when `declared_size`, the (width, height) in `label_path`, is the transpose of the
    size in `header`. (0, 0) means undeclared. Any other mismatch raises a UserError.
    """
    if declared_size in ((0, 0), header[:2]):
        return
    if declared_size[::-1] != header[:2] or header.orientation not in _TRANSPOSED_ORIENTATIONS:
        raise UserError(
            f"{label_path} declares a size of {declared_size[0]:g}x{declared_size[1]:g} for {image.name}, "
            f"but {image} is {header.width}x{header.height}. Check whether it was resized after labeling."
        )
    rows[:, :4] = rows[:, [1, 0, 3, 2]]
    if header.orientation in (6, 7):
        rows[:, [0, 2]] = header.width - rows[:, [2, 0]]
    if header.orientation in (7, 8):
        rows[:, [1, 3]] = header.height - rows[:, [3, 1]]


def read_image(path: Path, intensity_range: IntensityRange | None = None) -> np.ndarray:
    """Return RGB uint8 [height, width, 3], with the EXIF orientation applied.

    Of a TIFF, this is the first page. A 16-bit or float image requires `intensity_range`.
    """
    read_header(path)  # rejects an oversized image before its pixels are allocated
    return decode_image(path, intensity_range)


def decode_image(path: Path, intensity_range: IntensityRange | None) -> np.ndarray:
    """Decode like `read_image`, for a file that `read_header` has accepted. This function is thread-safe."""
    return convert_to_uint8(_decode_pixels(path, get_bands(intensity_range)), intensity_range, str(path))


def decode_pages(path: Path, intensity_range: IntensityRange | None) -> Iterator[np.ndarray]:
    """Yield each page of the TIFF at `path`, as `read_image` returns the first."""
    with tiff.open_pages(path) as pages:
        for page in pages:
            check_image_size(page.imagewidth, page.imagelength, str(path))
            pixels = tiff.decode_page(page, get_bands(intensity_range), path)
            yield convert_to_uint8(pixels, intensity_range, str(path))


def _decode_pixels(path: Path, bands: tiff.Bands | None) -> np.ndarray:
    """Return gray or RGB [height, width, 1 or 3] in the file's depth: uint8, uint16 or float32."""
    if is_tiff_file(path):
        with tiff.open_pages(path) as pages:
            return tiff.decode_page(pages[0], bands, path)
    check_file_size(path, MAX_FILE_BYTES)
    encoded = np.fromfile(path, np.uint8)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH) if encoded.size else None
    if image is None:
        raise UserError(f"{path} is not a readable image: it is truncated or corrupt. Replace or remove it.")
    return image


def convert_to_uint8(image: np.ndarray, intensity_range: IntensityRange | None, name: str) -> np.ndarray:
    """Convert a gray or RGB `image` [height, width, 1 or 3] to RGB uint8.

    uint16 and float values are mapped linearly from `intensity_range` to 0-255, and NaN to 0. `name`
    identifies the image in messages. A mostly saturated result logs one warning per range.
    """
    if image.dtype != np.uint8:
        image = _scale_intensities(image, intensity_range, name)
    return image if image.shape[2] == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def _scale_intensities(image: np.ndarray, intensity_range: IntensityRange | None, name: str) -> np.ndarray:
    if intensity_range is None or intensity_range[0] == intensity_range[1]:
        raise UserError(
            f"{name} has more than 8 bits per channel, but the training images had 8, so there is no "
            "intensity range to scale it by. Convert it to 8 bits, or train on images of its type."
        )
    black, white = intensity_range[:2]
    if image.dtype == np.uint16:
        scaled = np.interp(np.arange(2**16), (black, white), (0, 255)).round().astype(np.uint8)[image]
    else:  # unlike clip, fmax replaces NaN
        clipped = np.fmin(np.fmax(image, black), white)
        scaled = ((clipped - black) * (255 / (white - black))).round().astype(np.uint8)
    if np.isin(scaled[::8, ::8], (0, 255)).mean() > 0.9 and intensity_range not in _warned_intensity_ranges:
        _warned_intensity_ranges.add(intensity_range)
        log.warning(
            f"Over 90% of the pixels of {name} are outside the intensity range of the training images "
            f"({black:g} to {white:g}) and saturate. This is reported only once."
        )
    return scaled


def get_bands(intensity_range: IntensityRange | None) -> tiff.Bands | None:
    """Return the TIFF bands that `intensity_range` selects, or None for the default ones."""
    return tuple(intensity_range[2]) if intensity_range and len(intensity_range) == 3 else None


def select_bands(
    intensity_range: IntensityRange | None, bands: Sequence[int] | None
) -> IntensityRange | None:
    """Return `intensity_range` with its TIFF bands replaced by `bands`, unless that is None."""
    if bands is None:
        return intensity_range
    if len(bands) not in (1, 3) or min(bands) < 1:
        raise UserError(f"`bands` ({list(bands)}) must be one or three band numbers, starting at 1.")
    black, white = (intensity_range or (0.0, 0.0))[:2]
    return black, white, tuple(bands)


def format_intensity_range(intensity_range: IntensityRange) -> str:
    """Return the sentences that state the range and its bands."""
    black, white = intensity_range[:2]
    sentences = [f"Values from {black:g} to {white:g} are scaled to 0-255."] if black != white else []
    if bands := get_bands(intensity_range):
        sentences.append(f"In TIFF files, {tiff.format_bands(bands)}.")
    return " ".join(sentences)


def measure_intensity_range(
    paths: Sequence[Path], bands: Sequence[int] | None = None
) -> IntensityRange | None:
    """Return one intensity range for `bands` of the 16-bit and float images among `paths`, if there are any.

    A percentile over all pixels would clip small hot objects. The range therefore follows the per-image
    minima and maxima, limited so that the central 90% of the pixels keep a quarter of the gray values.
    """
    empty_range, sample_paths = select_bands(None, bands), paths[:: len(paths) // _MAX_INTENSITY_SAMPLES + 1]
    images = (_decode_pixels(path, get_bands(empty_range)) for path in sample_paths)
    # The median filter removes dead pixels.
    filtered_images = (cv2.medianBlur(image, 3) for image in images if image.dtype != np.uint8)
    percentiles = [_compute_percentiles(image) for image in filtered_images if not np.isnan(image).all()]
    if not percentiles:
        return empty_range
    lower_percentiles, upper_percentiles = np.hsplit(np.array(percentiles), 2)
    minimum, low = np.percentile(lower_percentiles, 2, 0, method="lower").tolist()
    high, maximum = np.percentile(upper_percentiles, 98, 0, method="higher").tolist()
    margin = 1.5 * (high - low) or np.inf
    black, white = max(minimum, low - margin), min(maximum, high + margin)
    return select_bands((float(black), float(white if white > black else black + 1)), bands)


def _compute_percentiles(image: np.ndarray) -> np.ndarray:
    """Return the 0th, 5th, 95th and 100th percentiles, without the no-data values NaN, 0 and 65535."""
    if image.dtype != np.uint16:  # 0 is a valid temperature here
        return np.percentile(image[np.isfinite(image)], [0, 5, 95, 100], method="lower")
    histogram = np.bincount(image.ravel(), minlength=2**16)
    if histogram[1:-1].any():
        histogram[[0, -1]] = 0
    cumulative_counts = histogram.cumsum()
    return cumulative_counts.searchsorted(np.array([0, 0.05, 0.95, 1]) * (cumulative_counts[-1] - 1) + 1)


def compute_resized_size(width: int, height: int, image_size: int) -> tuple[int, int]:
    """Return (width, height) in pixels after scaling the longest side to `image_size`, rounded up."""
    longest_side = max(width, height)
    return -(-width * image_size // longest_side), -(-height * image_size // longest_side)


def resize_longest_side(image: np.ndarray, image_size: int) -> np.ndarray:
    """Resize `image` [H, W, 3] to a longest side of `image_size`: bilinear, without antialiasing."""
    return cv2.resize(image, compute_resized_size(image.shape[1], image.shape[0], image_size))


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an RGB uint8 `image` [H, W, 3] as JPEG, downscaled if a side exceeds the format's limit."""
    if max(image.shape) > MAX_JPEG_SIDE_LENGTH:
        image = resize_longest_side(image, MAX_JPEG_SIDE_LENGTH)
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
