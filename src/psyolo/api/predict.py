"""`psyolo.predict`."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from psyolo.api.load import load
from psyolo.data.image_io import is_tiff_file, select_bands
from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.inputs import MapInputs
from psyolo.inference.output_directory import OutputDirectory
from psyolo.inference.predictor import Predictor
from psyolo.inference.sources import find_files, has_many_frames, is_live, iterate_frames, read_files
from psyolo.inference.tracking.regions import RegionSpecs
from psyolo.inference.tracking.sequences import sort_frame_paths
from psyolo.inference.tracking.writers import add_tracking_formats
from psyolo.inference.writers import DETECTIONS_FILE_NAME
from psyolo.structures import Detections
from psyolo.utils.concurrency import prefetch_items
from psyolo.utils.text import format_count

logger = logging.getLogger(__name__)


def predict(
    weights: str | Path,
    source: str | Path | int | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    save: Collection[str] = ("pictures",),
    frames: int | None = None,
    bands: Sequence[int] | None = None,
    camera_height: float | None = None,
    track: bool = False,
    lines: RegionSpecs = None,
    zones: RegionSpecs = None,
    follow_ground: bool = False,
    **options: Any,
) -> list[str]:
    """Detect objects in images, videos, a network stream or a camera, and write the results to a directory.

    Args:
        weights: A weights file, a run directory (its best weights), an export or a pretrained model's name.
        source: One or several files, directories or glob patterns; or one URL or camera index.
        out: The output directory; by default a new one in runs/. No existing file is overwritten,
            except those of an interrupted prediction.
        save: The outputs besides detections.json: pictures, visdrone, coco, yolo or geojson.
        frames: The maximum number of images and video frames to process.
        bands: The one or three TIFF bands to read, numbered from 1; by default those used in training.
        camera_height: For geojson, the height of drone photos above the ground, in meters; by default
            their height above the takeoff point.
        track: Track objects through each video and each directory of frames, and write mot/ and counts.json.
        lines: Count the tracks that cross these lines: {name: [(x1, y1), (x2, y2)]}, in pixels.
        zones: Count the tracks that enter these polygons: {name: [(x1, y1), ...]}, in pixels.
        follow_ground: Move `lines` and `zones` with the ground, from their position in the first frame.
        **options: The keyword arguments of `psyolo.load`.

    Returns:
        An error message for each file that could not be read completely.
    """
    if frames is not None and frames < 1:
        raise UserError(f"`frames` ({frames}) must be at least 1.")
    paths, live_source = _resolve_source(source)
    if bands is not None and not any(map(is_tiff_file, paths)):
        raise UserError("`bands` selects bands of TIFF files, but the sources include none.")
    tracking_options = {"lines": lines, "zones": zones, "follow_ground": follow_ground or None}
    formats = add_tracking_formats([save] if isinstance(save, str) else save, track, **tracking_options)
    paths = sort_frame_paths(paths) if track else paths
    read_errors: dict[str, None] = {}  # an ordered set: a corrupt file fails both its pose and its decoding

    def report_error(message: str) -> None:
        if message not in read_errors:
            read_errors[message] = None
            logger.warning(message)

    map_inputs = MapInputs(paths, formats, camera_height, report_error, track)
    predictor = load(weights, **options)
    tracker = predictor.build_tracker(lines, zones, follow_ground) if track else None
    predictor = tracker.predictor if tracker else predictor  # with the low scores that continue tracks
    intensity_range = select_bands(predictor.metadata.intensity_range, bands)
    output = OutputDirectory(
        Path(out).expanduser() if out else None,
        formats,
        paths or ("camera" if isinstance(live_source, int) else "stream"),
        predictor.metadata,
    )

    if live_source is None:
        file_frames = read_files(map_inputs.frame_paths, intensity_range, report_error)
        input_frames = prefetch_items(islice(file_frames, frames))
    else:  # prefetching would only add latency
        input_frames = (frame for frame in islice(iterate_frames(live_source, intensity_range), frames))
    predictions = prefetch_items(predictor.predict_frames(input_frames, parallel=has_many_frames(paths)))
    results = tracker.track_frames(predictions) if tracker else predictions
    results = map_inputs.extend_results(results, predictor, intensity_range)
    with closing(input_frames), closing(predictions), output:
        summary = _write_results(results, output, predictor, frames, is_live_source=live_source is not None)
    if output.path is None or summary is None:
        raise UserError(" ".join(["No image could be read.", *islice(read_errors, 1)]))
    logger.info(f"{summary} Results: {output.path / DETECTIONS_FILE_NAME}")
    return list(read_errors)


def _resolve_source(source: str | Path | int | Sequence[str | Path]) -> tuple[list[Path], str | int | None]:
    """Return the distinct files of `source` and None, or no files and its URL or camera index."""
    sources: Sequence[Any] = [source] if isinstance(source, str | Path | int) else source
    if len(sources) == 1 and is_live(sources[0]):
        return [], sources[0]
    paths = {path.absolute(): path for pattern in sources for path in find_files(pattern)}
    return list(paths.values()), None


def _write_results(
    results: Iterable[tuple[Frame, Detections]],
    output: OutputDirectory,
    predictor: Predictor,
    max_frame_count: int | None,
    is_live_source: bool,
) -> str | None:
    """Write `results` and finish `output`. Return a summary, or None if there was no frame."""
    results, expected_count = islice(results, max_frame_count), max_frame_count or output.count_still_images()
    start_time, frame_count, object_count, tiled_count = time.perf_counter(), 0, 0, 0
    try:
        for frame, detections in tqdm(results, "Detecting", expected_count, leave=False, disable=None):
            output.write(frame, detections)
            frame_count, object_count = frame_count + 1, object_count + len(detections)
            tiled_count += predictor.count_tiles(*(frame.full_size or frame.image.shape[1::-1])) > 0
    except (KeyboardInterrupt, UserError):
        if is_live_source:  # the usual end of a recording, which no rerun could restore
            output.finish()
        raise
    output.finish()
    if frame_count == 0:
        return None
    tiling = f" ({tiled_count:,} split into tiles)" if tiled_count else ""
    return (
        f"{format_count(object_count, 'object')} in {format_count(frame_count, 'image')}{tiling}, at "
        f"{frame_count / (time.perf_counter() - start_time):.1f} images/s ({predictor.backend.name}, "
        f"{predictor.backend.precision})."
    )
