"""The georeferenced inputs of `predict`, and the TIFFs that are too large to decode at once."""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from psyolo.data import tiff
from psyolo.data.image_io import MAX_PIXELS, IntensityRange, is_tiff_file
from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.camera import read_camera_pose
from psyolo.inference.georeferencing.raster import open_raster
from psyolo.inference.georeferencing.raster_detection import MAX_OVERVIEW_PIXELS, detect_in_raster
from psyolo.inference.georeferencing.views import Georeference, MapFrame
from psyolo.inference.sources import is_video
from psyolo.structures import Detections

if TYPE_CHECKING:
    from psyolo.inference.predictor import Predictor

_OVERVIEW_FORMATS = {"json", "geojson", "pictures", "visdrone"}  # these need no full-resolution pixels


class MapInputs:
    """Reads the headers of `paths` before any detection, and separates the TIFFs to read by windows.

    With "geojson" in `formats`, `report_error(message)` is called for each file without a georeference,
    and a UserError is raised if none has one.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        formats: Collection[str],
        camera_height: float | None,
        report_error: Callable[[str], None],
        track: bool = False,
    ) -> None:
        if camera_height is not None and not 0 < camera_height < math.inf:
            raise UserError(f"`camera_height` ({camera_height}) must be a positive number of meters.")
        self._report_error = report_error
        self._georeferences: dict[Path | None, Georeference] = {}
        errors = []
        for path in paths if "geojson" in formats else ():
            try:
                self._georeferences[path] = _read_georeference(path, camera_height)
            except UserError as error:
                errors.append(str(error))
        if "geojson" in formats and not self._georeferences:
            raise UserError(
                " ".join(["`save` geojson needs GeoTIFFs or drone photos with a pose.", *errors[:1]])
            )

        pixel_counts = {path: count for path in paths if (count := _count_tiff_pixels(path))}
        if camera_height is not None and self._georeferences.keys() <= pixel_counts.keys():
            raise UserError("`camera_height` has no effect without drone photos and `save` geojson.")
        self._raster_paths = {
            path: count
            for path, count in pixel_counts.items()
            if count > MAX_PIXELS or path in self._georeferences
        }
        unsupported_formats = sorted(set(formats) - _OVERVIEW_FORMATS)
        for path, pixel_count in self._raster_paths.items():
            if track:
                raise UserError(f"{path} is read by windows, so `track` is not available.")
            if pixel_count > MAX_OVERVIEW_PIXELS and unsupported_formats:
                raise UserError(
                    f"{path} is read by windows, so `save` {unsupported_formats[0]} is not available. "
                    f"Choose from {', '.join(sorted(_OVERVIEW_FORMATS))}, or split the file into tiles."
                )
        self.frame_paths = [path for path in paths if path not in self._raster_paths]
        for message in errors:
            report_error(message)

    def extend_results(
        self,
        results: Iterable[tuple[Frame, Detections]],
        predictor: "Predictor",
        intensity_range: IntensityRange | None,
    ) -> Generator[tuple[Frame, Detections]]:
        """Yield the `results` of `frame_paths` with their poses, and then the result of each raster.

        Iterate in the main thread: a raster takes minutes, and only that thread can be interrupted.
        """
        for frame, detections in results:
            if pose := self._georeferences.get(frame.path):
                frame = MapFrame(**vars(frame), georeference=pose)
            yield frame, detections
        for path in self._raster_paths:
            try:
                with open_raster(path) as raster:
                    overview, detections = detect_in_raster(raster, predictor, intensity_range)
                    frame = MapFrame(
                        overview, path, full_size=raster.size, georeference=self._georeferences.get(path)
                    )
            except UserError as error:
                self._report_error(str(error))
            else:
                yield frame, detections


def _read_georeference(path: Path, camera_height: float | None) -> Georeference:
    if is_video(path):
        raise UserError(f"{path} cannot be georeferenced: the poses of a video are not read.")
    if not _count_tiff_pixels(path):
        return read_camera_pose(path, camera_height)
    with open_raster(path) as raster:
        return raster.read_georeference()


def _count_tiff_pixels(path: Path) -> int:
    """Return the pixel count of the first page, or 0 if `path` is not a readable TIFF."""
    with suppress(UserError):
        if is_tiff_file(path):
            with tiff.open_pages(path) as pages:
                return int(pages[0].imagewidth) * int(pages[0].imagelength)
    return 0
