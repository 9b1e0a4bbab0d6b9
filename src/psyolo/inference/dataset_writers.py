"""Pre-labeling: writers of complete datasets, with the detections as labels."""

import json
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import yaml

from psyolo.data.detection_files import format_yolo_rows, list_coco_rows
from psyolo.data.image_io import MAX_JPEG_SIDE_LENGTH, encode_jpeg, read_header, resize_longest_side
from psyolo.inference.frame import Frame
from psyolo.inference.writers import ResultWriter, get_frame_path
from psyolo.structures import Detections
from psyolo.utils.file_io import write_atomic

_DESCRIPTION = "Model-labelled by psyolo, and not reviewed by a person."
_JPEG_SIGNATURE = b"\xff\xd8"


class DatasetWriter(ResultWriter):
    """Writes each frame as an upright 8-bit JPEG, so that every tool sees the pixels that the model saw."""

    subdirectory: str
    index_file_names: tuple[str, ...]

    def get_output_path(self, input_path: Path | None) -> Path:
        return self._get_split_path("images", input_path, ".jpg")

    def list_output_paths(self, input_path: Path | None) -> list[Path]:
        index_paths = [self.directory / self.subdirectory / name for name in self.index_file_names]
        return [self.get_output_path(input_path), *index_paths]

    def __enter__(self) -> Self:
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []  # serialized, one item per frame that has any
        self._annotation_count = 0
        self.callback(self._write_index)
        return self

    def write(self, frame: Frame, detections: Detections) -> None:
        image = frame.image
        if max(image.shape) > MAX_JPEG_SIDE_LENGTH:
            image = resize_longest_side(image, MAX_JPEG_SIDE_LENGTH)
        height, width = image.shape[:2]
        scale = max(height, width) / max(frame.full_size or frame.image.shape[:2])
        path = get_frame_path(self.get_output_path(frame.path), frame, ".jpg")
        name = path.relative_to(self.directory / self.subdirectory / "images/train").as_posix()
        entry = {"id": len(self._images) + 1, "file_name": name, "width": width, "height": height}
        content = _read_upright_jpeg(frame) or encode_jpeg(image)
        write_atomic(path, content, durable=False)
        self._write_labels(frame, replace(detections, boxes=detections.boxes * scale), entry)
        self._images.append(entry)
        if len(self._images).bit_count() == 1:  # linear total time, and a valid index after a kill
            self._write_index()

    def _get_split_path(self, kind: str, input_path: Path | None, suffix: str) -> Path:
        name, directory = self.names[input_path], self.directory / self.subdirectory / kind / "train"
        return directory / (name.relative_path if name.has_frames else f"{name.stem}{suffix}")

    def _write_index(self) -> None:
        for name, text in zip(self.index_file_names, self._format_index_files(), strict=True):
            write_atomic(self.directory / self.subdirectory / name, text, durable=False)

    @abstractmethod
    def _write_labels(self, frame: Frame, detections: Detections, image_entry: dict[str, Any]) -> None: ...

    @abstractmethod
    def _format_index_files(self) -> list[str]:
        """Return the content of each of `index_file_names`."""


class CocoDatasetWriter(DatasetWriter):
    """Writes coco/images/train/ and coco/annotations/instances_train.json."""

    subdirectory, index_file_names = "coco", ("annotations/instances_train.json",)

    def _write_labels(self, frame: Frame, detections: Detections, image_entry: dict[str, Any]) -> None:
        entries = [
            {"id": annotation_id, "image_id": image_entry["id"], "category_id": label + 1, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0, "segmentation": [], "score": score}
            for annotation_id, (box, score, label) in enumerate(
                list_coco_rows(detections), self._annotation_count + 1
            )
        ]
        if entries:
            self._annotation_count += len(entries)
            self._annotations.append(json.dumps(entries)[1:-1])

    def _format_index_files(self) -> list[str]:
        categories = [{"id": index, "name": name} for index, name in enumerate(self.metadata.class_names, 1)]
        header = {"info": {"description": _DESCRIPTION}, "licenses": [], "categories": categories}
        text = json.dumps(header | {"images": self._images})
        return [f'{text[:-1]}, "annotations": [{", ".join(self._annotations)}]}}\n']


class YoloDatasetWriter(DatasetWriter):
    """Writes yolo/images/train/, yolo/labels/train/ and the class names."""

    subdirectory, index_file_names = "yolo", ("data.yaml", "train.txt", "classes.txt")

    def list_output_paths(self, input_path: Path | None) -> list[Path]:
        return [*super().list_output_paths(input_path), self._get_split_path("labels", input_path, ".txt")]

    def _write_labels(self, frame: Frame, detections: Detections, image_entry: dict[str, Any]) -> None:
        path = get_frame_path(self._get_split_path("labels", frame.path, ".txt"), frame, ".txt")
        size = image_entry["width"], image_entry["height"]
        write_atomic(path, format_yolo_rows(detections, size), durable=False)

    def _format_index_files(self) -> list[str]:
        names = self.metadata.class_names
        config = yaml.safe_dump({"train": "train.txt", "names": dict(enumerate(names))}, allow_unicode=True)
        return [
            f"# {_DESCRIPTION}\n{config}",
            "".join(f"./images/train/{entry['file_name']}\n" for entry in self._images),
            "".join(f"{name}\n" for name in names),
        ]


def _read_upright_jpeg(frame: Frame) -> bytes | None:
    """Return the file of `frame` if it can be copied, which keeps its quality and its EXIF data."""
    path = frame.path
    if path is None or path.suffix.lower() not in (".jpg", ".jpeg") or frame.frame_index is not None:
        return None
    content = path.read_bytes()
    return content if content.startswith(_JPEG_SIGNATURE) and read_header(path).orientation == 1 else None
