"""The output files of `predict`: one streaming writer per `save` value."""

import json
from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from psyolo.checkpoint.weights import ModelMetadata
from psyolo.data.detection_files import format_visdrone_rows, list_coco_rows
from psyolo.data.image_io import encode_jpeg
from psyolo.inference.frame import Frame
from psyolo.structures import Detections
from psyolo.utils.file_io import write_atomic
from psyolo.visualization.drawing import draw_detections

DETECTIONS_FILE_NAME = "detections.json"


class InputName(NamedTuple):
    """The names under which the results of one input are written."""

    relative_path: PurePosixPath  # from the inputs' common directory
    stem: str  # unique among the inputs
    is_video: bool
    has_frames: bool  # a video or a multi-page TIFF


OutputNames = dict[Path | None, InputName]  # by Frame.path


class ResultWriter(ExitStack):
    """Writes one kind of output. It creates nothing until it is entered, and closes its files on exit."""

    def __init__(self, directory: Path, names: OutputNames, metadata: ModelMetadata) -> None:
        super().__init__()
        self.directory, self.names, self.metadata = directory, names, metadata

    @abstractmethod
    def get_output_path(self, input_path: Path | None) -> Path:
        """Return the file or directory that receives the results of one input."""

    def list_output_paths(self, input_path: Path | None) -> list[Path]:
        """Return every file and directory that is written for one input."""
        return [self.get_output_path(input_path)]

    @abstractmethod
    def write(self, frame: Frame, detections: Detections) -> None:
        """Write the results of one frame. The frames of a video are consecutive and in order."""


class CocoWriter(ResultWriter):
    """Writes all detections to one COCO results file, which is valid JSON after every frame."""

    _TRAILER = b"\n]\n"

    def get_output_path(self, input_path: Path | None) -> Path:
        return self.directory / DETECTIONS_FILE_NAME

    def __enter__(self) -> Self:
        write_atomic(self.get_output_path(None), b"[" + self._TRAILER, durable=False)
        self._file = self.enter_context(self.get_output_path(None).open("r+b"))
        self._trailer_offset = 1
        return self

    def write(self, frame: Frame, detections: Detections) -> None:
        name, stem, *_ = self.names[frame.path]
        image_fields: dict[str, Any] = {"image_id": stem, "file_name": str(name)}
        if frame.frame_index is not None:
            image_fields |= {"image_id": f"{name}/{frame.frame_index:06}", "frame": frame.frame_index}
        class_names = self.metadata.class_names
        category_ids = self.metadata.category_ids or range(1, len(class_names) + 1)
        # Only the numbers differ between the boxes of a class, so the other fields are serialized once.
        prefixes = {
            label: json.dumps(
                image_fields | {"category_id": category_ids[label], "category_name": class_names[label]}
            )[:-1]
            for label in set(detections.labels.tolist())
        }
        track_fields = [""] * len(detections)
        if detections.track_ids is not None:
            track_fields = [f', "track_id": {track_id}' for track_id in detections.track_ids.tolist()]
        text = "".join(
            f',\n{prefixes[label]}, "bbox": {box}, "score": {score}{track_field}}}'
            for (box, score, label), track_field in zip(list_coco_rows(detections), track_fields, strict=True)
        )
        entries = text.removeprefix("," if self._trailer_offset == 1 else "").encode()
        # Extend the file with whitespace first, so that a full disk fails before the trailer is overwritten.
        self._file.seek(self._trailer_offset + len(self._TRAILER))
        self._file.write(b" " * len(entries))
        self._file.flush()
        self._file.seek(self._trailer_offset)
        self._file.write(entries + self._TRAILER)
        self._file.flush()
        self._trailer_offset += len(entries)


class AnnotatedImageWriter(ResultWriter):
    """Draws the detections, into a JPEG file per image or TIFF page and an MP4 file per video."""

    _video_path: Path | None = None

    def get_output_path(self, input_path: Path | None) -> Path:
        name = self.names[input_path]
        if name.is_video:
            return self.directory / f"{name.stem}.mp4"
        return self.directory / (name.relative_path if name.has_frames else f"{name.stem}.jpg")

    def write(self, frame: Frame, detections: Detections) -> None:
        path = self.get_output_path(frame.path)
        if frame.full_size:
            scale = max(frame.image.shape[:2]) / max(frame.full_size)
            detections = replace(detections, boxes=detections.boxes * scale)
        image = draw_detections(frame.image, detections, self.metadata.class_names)
        frame.draw_overlay(image)
        if frame.timestamp is None:
            write_atomic(get_frame_path(path, frame, ".jpg"), encode_jpeg(image), durable=False)
            return
        if path != self._video_path:
            from psyolo.inference.video import VideoWriter  # PyAV is slow to import

            self.close()  # the previous video
            self._video_path, self._video_writer = path, VideoWriter(path, frame.fps, *image.shape[1::-1])
            self.callback(self._video_writer.close)
        self._video_writer.write(image, frame.timestamp)


class VisDroneWriter(ResultWriter):
    """Writes a VisDrone result file per image, and a directory of them per video or multi-page TIFF."""

    def get_output_path(self, input_path: Path | None) -> Path:
        name = self.names[input_path]
        return self.directory / "visdrone" / (name.relative_path if name.has_frames else f"{name.stem}.txt")

    def write(self, frame: Frame, detections: Detections) -> None:
        path = get_frame_path(self.get_output_path(frame.path), frame, ".txt")
        write_atomic(path, format_visdrone_rows(detections), durable=False)


def get_frame_path(output_path: Path, frame: Frame, suffix: str) -> Path:
    return output_path if frame.frame_index is None else output_path / f"{frame.frame_index:06}{suffix}"
