"""TIFF files read by windows with rasterio, and the georeference of a GeoTIFF."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from psyolo.data import tiff
from psyolo.data.image_io import IntensityRange, convert_to_uint8, get_bands
from psyolo.errors import UserError
from psyolo.utils.imports import import_optional

if TYPE_CHECKING:
    from tifffile import TiffPage

log = logging.getLogger(__name__)

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 64_000_000, 1_000_000_000
# No sidecar file is read: GDAL would open it with any driver, and some drivers open URLs.
_GDAL_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}


@dataclass(frozen=True)
class RasterGeoreference:
    """An affine transform from pixels to a coordinate reference system."""

    transform: np.ndarray  # [2, 3]
    crs: Any  # a rasterio CRS

    def locate_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the WGS 84 longitude and latitude [..., 2] of xy `pixels` [..., 2]."""
        from rasterio.warp import transform

        x, y = (pixels.reshape(-1, 2) @ self.transform[:, :2].T + self.transform[:, 2]).T
        return np.transpose(transform(self.crs, "EPSG:4326", x, y)).reshape(pixels.shape)


@dataclass(frozen=True)
class Raster:
    """An open single-page TIFF."""

    path: Path
    dataset: Any  # a rasterio dataset
    page: "TiffPage"
    has_mask: bool

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.dataset.width, self.dataset.height

    def read_georeference(self) -> RasterGeoreference:
        """Return the georeference, or raise a UserError that names what is missing."""
        crs, transform = self.dataset.crs, self.dataset.transform
        try:
            if self.dataset.gcps[0] or (transform.is_identity and self.dataset.rpcs):
                raise ValueError("it has only control points or RPCs. Orthorectify it with gdalwarp")
            if transform.is_identity or transform.is_degenerate or not crs:
                raise ValueError("it has no embedded transform and CRS. World files are not read")
            if not (crs.is_geographic or crs.is_projected):
                raise ValueError("its CRS is local. Assign a geographic or projected one")
            georeference = RasterGeoreference(np.reshape(transform[:6], (2, 3)), crs)
            center = georeference.locate_pixels(np.divide(self.size, 2))
            if not (np.abs(center) <= (360, 90)).all():
                raise ValueError("its coordinates are outside the range of its CRS")
        except Exception as error:  # PROJ's errors have no public base class
            raise UserError(f"{self.path} cannot be georeferenced: {error}.") from None
        return georeference

    def limit_cache(self, window_height: int) -> Any:
        """Return a context in which GDAL caches one row of windows if blocks span the raster, or else 64 MB.

        With a smaller cache, each window would decode its strips again, in time quadratic in the width.
        """
        import rasterio

        block_height, block_width = self.dataset.block_shapes[0]
        width = min(self.dataset.width, window_height + 2 * block_width)
        height = min(self.dataset.height, window_height + 2 * block_height)
        pixel_bytes = self.dataset.count * np.dtype(self.dataset.dtypes[0]).itemsize + 1  # with a mask
        cache_bytes = round(1.1 * width * height * pixel_bytes)
        if block_width * block_height * pixel_bytes > _MAX_CACHE_BYTES:
            raise UserError(f"{self.path} has blocks of over 1 GB. Convert it: gdal_translate -co TILED=YES")
        if cache_bytes > _MAX_CACHE_BYTES:
            log.warning(f"The wide strips of {self.path} are slow to read. Use gdal_translate -co TILED=YES.")
        return rasterio.Env(GDAL_CACHEMAX=min(max(cache_bytes, _MIN_CACHE_BYTES), _MAX_CACHE_BYTES))

    def read_window(
        self, window: Sequence[int], intensity_range: IntensityRange | None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the RGB uint8 image of an xyxy `window` and its valid-pixel mask, or None without data."""
        from rasterio.enums import ColorInterp

        ranges = (window[1], window[3]), (window[0], window[2])
        samples = self.dataset.read(window=ranges)
        if ColorInterp.alpha in self.dataset.colorinterp:  # GDAL's mask ignores it beside more than 3 bands
            is_valid = samples[self.dataset.colorinterp.index(ColorInterp.alpha)] != 0
        elif self.has_mask:
            is_valid = self.dataset.read_masks(1, window=ranges) != 0
        elif self.dataset.nodata is not None:
            is_valid = (samples != self.dataset.nodata).any(0)
        else:
            is_valid = np.ones(samples.shape[1:], bool)
        if not is_valid.any():
            return None
        # Stacking interleaves the bands several times faster than a transposed copy.
        pixels = tiff.convert_samples(np.stack(samples, -1), self.page, get_bands(intensity_range), self.path)
        if pixels.dtype == np.float32:
            is_valid &= ~np.isnan(pixels).all(2)
        if pixels.dtype != np.uint8 and intensity_range:  # so that no data does not count as saturation
            pixels[~is_valid] = np.mean(intensity_range[:2])
        image = np.ascontiguousarray(convert_to_uint8(pixels, intensity_range, str(self.path)))
        if pixels.dtype != np.uint8:
            image[~is_valid] = 0
        return (image, is_valid) if is_valid.any() else None


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    """Open a TIFF without access to any other file or the network. Read errors become UserError."""
    page = _read_page(path)
    os.environ["PROJ_NETWORK"] = "OFF"  # PROJ reads its only switch when a context is created
    rasterio = import_optional("rasterio", "geo")
    try:
        with rasterio.Env(**_GDAL_OPTIONS):
            with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
                dataset = rasterio.open(path.absolute(), driver="GTiff", GEOREF_SOURCES="INTERNAL")
            with dataset:
                if dataset.tags(ns="OVERVIEWS"):  # GDAL would open that file or URL when it looks for a mask
                    raise UserError(
                        f"{path} refers to an external overview file. Remove OVERVIEW_FILE from it."
                    )
                has_mask = rasterio.enums.MaskFlags.per_dataset in dataset.mask_flag_enums[0]
                yield Raster(path, dataset, page, has_mask)
    except rasterio.errors.RasterioError as error:
        cause = error.__cause__ or error
        raise UserError(f"{path} is not a readable image ({cause}). Replace or remove it.") from None


def _read_page(path: Path) -> "TiffPage":
    """Return the only page of `path`, if GDAL decodes it to the same samples as tifffile."""
    with tiff.open_pages(path) as pages:
        page = pages[0]
        tiff.check_page(page, path)
        if len(pages) > 1 or tiff.get_orientation(page) != 1:
            raise UserError(f"{path} has several pages or an orientation tag, so it is not read by windows.")
        is_jpeg = page.photometric == 6 and page.compression == 7  # both libraries convert its YCbCr
        if page.photometric > 3 and not is_jpeg:
            raise UserError(f"{path} is not gray, RGB or paletted, so it is not read by windows.")
        for name in ("ColorMap", "GDAL_NODATA"):
            page.tags.valueof(name)  # loads the value while the file is open
    return page
