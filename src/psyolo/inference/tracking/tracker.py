"""The tracking stage, which joins a predictor, camera motion, association and counting."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.sources import (
    ImageSource,
    find_files,
    has_many_frames,
    is_live,
    iterate_frames,
    read_files,
)
from psyolo.inference.tracking.association import TrackAssociator
from psyolo.inference.tracking.camera_motion import CameraMotionEstimator
from psyolo.inference.tracking.counting import Counts, TrackCounter
from psyolo.inference.tracking.regions import RegionSpecs, draw_regions, is_outside_frame, parse_regions
from psyolo.inference.tracking.sequences import get_sequence_path, sort_frame_paths
from psyolo.structures import Detections
from psyolo.utils.concurrency import prefetch_items

if TYPE_CHECKING:
    from psyolo.inference.predictor import Predictor
    from psyolo.inference.results import FrameDetections

logger = logging.getLogger(__name__)

_LOW_SCORE = 0.1  # boxes from here to `min_score` continue tracks, but are not returned


@dataclass(frozen=True, kw_only=True)
class TrackedFrame(Frame):
    """A frame with the counter of its sequence, which is current until the next frame is tracked."""

    counter: TrackCounter

    def draw_overlay(self, canvas: np.ndarray) -> None:
        draw_regions(canvas, self.counter.list_regions())


class Tracker:
    """Tracks and counts objects in one sequence at a time. IDs and counts restart with each sequence.

    Args:
        predictor: Its `min_score` selects the boxes that are returned, and that can start a track.
        lines: Counting lines, as {name: [(x1, y1), (x2, y2)]} or as strings "[NAME=]X1,Y1,X2,Y2", in pixels.
        zones: Counting polygons, in the same forms.
        follow_ground: Move `lines` and `zones` with the ground from the first frame on, instead of keeping
            them fixed in the image.
    """

    def __init__(
        self,
        predictor: "Predictor",
        lines: RegionSpecs = None,
        zones: RegionSpecs = None,
        follow_ground: bool = False,
    ) -> None:
        self._lines, self._zones = parse_regions(lines, "line"), parse_regions(zones, "zone")
        if follow_ground and not self._lines and not self._zones:
            raise UserError("`follow_ground` has no effect without `lines` or `zones`.")
        self._follow_ground, self._min_score = follow_ground, float(predictor.config.min_score)
        nms = predictor.backend.embedded_nms
        low_score = max(_LOW_SCORE, nms.min_score) if nms else _LOW_SCORE
        self.predictor = predictor.with_options(min_score=min(low_score, self._min_score))
        self.reset()

    def reset(self) -> None:
        """Start a new sequence with the next frame."""
        self._associator: TrackAssociator | None = None
        self._sequence_path: Path | None = None
        self._timestamp, self._frame_index = 0.0, -1
        self._estimator = CameraMotionEstimator()
        self._counter = TrackCounter(
            self.predictor.class_names, self._lines, self._zones, self._follow_ground
        )

    def get_counts(self) -> Counts:
        """Return the counts of the current sequence so far."""
        return self._counter.get_counts()

    def update(self, image: ImageSource, timestamp: float | None = None) -> "FrameDetections":
        """Detect and track in the next `image`, at `timestamp` seconds; by default 1/30 s after the last."""
        frames = iterate_frames(image, self.predictor.metadata.intensity_range)
        if (frame := next(frames, None)) is None or next(frames, None) is not None:
            raise UserError("`update` takes one image. Pass a video or a directory to `stream`.")
        detections = self.predictor.predict_image(frame.image)
        _, detections = self.track_frame(Frame(frame.image, timestamp=timestamp), detections)
        return self.predictor.build_result(frame, detections)

    def stream(self, source: ImageSource) -> Iterator["FrameDetections"]:
        """Yield the tracked results of `source`, like `Predictor.stream`. It starts a new sequence."""
        self.reset()
        with closing(self._predict_source(source)) as results:
            for frame, detections in self.track_frames(results):
                yield self.predictor.build_result(frame, detections)

    def track_frames(
        self, results: Iterable[tuple[Frame, Detections]]
    ) -> Generator[tuple[Frame, Detections]]:
        """Apply `track_frame` to the results of `self.predictor`."""
        return (self.track_frame(frame, detections) for frame, detections in results)

    def track_frame(self, frame: Frame, detections: Detections) -> tuple[TrackedFrame, Detections]:
        """Return `frame` with its counter, and the `detections` above `min_score` with their track IDs."""
        sequence_path = get_sequence_path(frame)
        is_rewound = frame.frame_index is not None and frame.frame_index <= self._frame_index
        if self._associator is None or sequence_path != self._sequence_path or is_rewound:
            self.reset()
            self._associator, self._sequence_path = TrackAssociator(self._min_score, frame.fps), sequence_path
            self._timestamp = (frame.timestamp or 0) - 1 / frame.fps
            self._check_regions(*frame.image.shape[1::-1])
        timestamp = self._timestamp + 1 / frame.fps if frame.timestamp is None else frame.timestamp
        if not timestamp >= self._timestamp:
            raise UserError(f"`timestamp` ({timestamp}) is before the previous one ({self._timestamp:g}).")
        elapsed_seconds, self._timestamp = timestamp - self._timestamp, timestamp
        self._frame_index = -1 if frame.frame_index is None else frame.frame_index

        is_confident = detections.scores > self._min_score
        motion = self._estimator.estimate_motion(frame.image, detections.boxes[is_confident])
        track_ids = self._associator.assign_ids(detections, motion, elapsed_seconds)
        detections = replace(detections, track_ids=track_ids)[is_confident]
        self._counter.update_counts(detections, self._associator.get_active_ids(), motion)
        frame_fields = {field.name: getattr(frame, field.name) for field in fields(Frame)}
        return TrackedFrame(**frame_fields, counter=self._counter), detections

    def _predict_source(self, source: ImageSource) -> Generator[tuple[Frame, Detections]]:
        """Do `Predictor.predict_source`, with the files of a directory or pattern in sequence order."""
        if not isinstance(source, str | Path) or is_live(source) or Path(source).expanduser().is_file():
            return self.predictor.predict_source(source)
        paths = sort_frame_paths(find_files(source))
        frames = prefetch_items(read_files(paths, self.predictor.metadata.intensity_range, logger.warning))
        return self.predictor.predict_frames(frames, parallel=has_many_frames(paths))

    def _check_regions(self, width: int, height: int) -> None:
        """Warn about each line and zone that is fixed outside a frame of this size."""
        for name, points in (*self._lines.items(), *self._zones.items()):
            if not self._follow_ground and is_outside_frame(points, width, height):
                logger.warning(f"'{name}' is outside the {width}x{height} frame, so its count will be 0.")
