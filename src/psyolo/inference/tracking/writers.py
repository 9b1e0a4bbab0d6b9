"""The outputs of tracking: MOT text and counts."""

import json
import logging
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.tracking.counting import Counts, TrackCounter, format_region_counts
from psyolo.inference.tracking.tracker import TrackedFrame
from psyolo.inference.writers import ResultWriter
from psyolo.structures import Detections
from psyolo.utils.file_io import write_atomic
from psyolo.utils.text import format_count

logger = logging.getLogger(__name__)

COUNTS_FILE_NAME = "counts.json"
_TRACKING_FORMATS = ("mot", "counts")


def add_tracking_formats(formats: Collection[str], track: bool, **options: object) -> list[str]:
    """Return `formats`, with those of tracking if `track`. Reject formats and `options` that conflict."""
    if track:
        if "geojson" in formats:
            raise UserError(
                "`track` cannot be combined with `save` geojson, which merges objects by position."
            )
        return [*formats, *_TRACKING_FORMATS]
    names = [f"`save` {name}" for name in _TRACKING_FORMATS if name in formats]
    if names := names + [f"`{name}`" for name, value in options.items() if value is not None]:
        raise UserError(f"{names[0]} requires `track`.")
    return list(formats)


class _SequenceWriter(ResultWriter):
    @cached_property
    def sequence_names(self) -> dict[Path | None, str]:
        """The stem of each video and the directory of each still image, from the inputs' common directory."""
        used_names = {name.stem.casefold() for name in self.names.values() if name.has_frames}
        directory_names: dict[PurePosixPath, str] = {}
        sequence_names = {}
        for path, name in self.names.items():
            if name.has_frames or path is None:
                sequence_names[path] = name.stem
                continue
            if (directory := name.relative_path.parent) not in directory_names:
                text = str(directory) if directory.name else path.parent.resolve().name or "images"
                while text.casefold() in used_names:
                    text += "-images"
                used_names.add(text.casefold())
                directory_names[directory] = text
            sequence_names[path] = directory_names[directory]
        return sequence_names


class MotWriter(_SequenceWriter):
    """Writes the tracked boxes of each sequence to a MOTChallenge results file."""

    _path: Path | None = None

    def get_output_path(self, input_path: Path | None) -> Path:
        return self.directory / "mot" / f"{self.sequence_names[input_path]}.txt"

    def __enter__(self) -> Self:
        # Still images are numbered among all inputs, so that an unreadable one shifts no other.
        self._image_numbers: dict[Path | None, int] = {}
        image_counts: Counter[str] = Counter()
        for path, name in self.sequence_names.items():
            self._image_numbers[path] = image_counts[name] = image_counts[name] + 1
        return self

    def write(self, frame: Frame, detections: Detections) -> None:
        assert detections.track_ids is not None
        if (path := self.get_output_path(frame.path)) != self._path:
            self.close()  # the previous sequence
            path.parent.mkdir(parents=True, exist_ok=True)
            self._path, self._file = path, self.enter_context(path.open("a", newline="\n"))
        number = self._image_numbers[frame.path] if frame.frame_index is None else frame.frame_index + 1
        rows = zip(
            detections.track_ids.tolist(), detections.boxes.tolist(), detections.scores.tolist(), strict=True
        )
        self._file.writelines(
            f"{number},{track_id},{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.4f},-1,-1,-1\n"
            for track_id, (x1, y1, x2, y2), score in rows
            if track_id > 0
        )
        self._file.flush()


class CountsWriter(_SequenceWriter):
    """Writes and logs the counts of every sequence when it is closed, also after an interruption."""

    def get_output_path(self, input_path: Path | None) -> Path:
        return self.directory / COUNTS_FILE_NAME

    def __enter__(self) -> Self:
        self._counters: dict[str, TrackCounter] = {}
        self.callback(self._write_file)
        return self

    def write(self, frame: Frame, detections: Detections) -> None:
        assert isinstance(frame, TrackedFrame)
        self._counters[self.sequence_names[frame.path]] = frame.counter

    def _write_file(self) -> None:
        sequence_counts = {name: counter.get_counts() for name, counter in self._counters.items()}
        write_atomic(self.get_output_path(None), json.dumps(sequence_counts, indent=2) + "\n")
        for name, counts in sequence_counts.items():
            logger.info(f"{name}: {format_counts(counts)}")


def format_counts(counts: Counts) -> str:
    """Return a summary such as "3 tracks (2 car, 1 van); gate: 2 down, 0 up"."""
    objects = Counter(counts["objects"])
    classes = ", ".join(f"{count:,} {name}" for name, count in objects.most_common())
    parts = [format_count(objects.total(), "track") + (f" ({classes})" if classes else "")]
    if counts["scene_cuts"]:
        parts.append(f"{format_count(counts['scene_cuts'], 'scene cut')}, after which objects count again")
    return "; ".join(parts + format_region_counts(counts))
