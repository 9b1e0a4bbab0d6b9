"""FiftyOne's own formats: labels.json of an image detection dataset, and samples.json."""

import re
from pathlib import Path
from typing import Any

from psyolo.data.formats import shapes
from psyolo.data.formats.annotation_files import AnnotationFileReader
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.shapes import ImageLabels, LabeledImages, Shape, ShapeReader
from psyolo.data.image_io import IMAGE_SUFFIXES
from psyolo.errors import UserError
from psyolo.utils.file_io import list_files_recursive, read_json

_SIGNATURE = re.compile(r'"labels"\s*:\s*\{|"samples"\s*:\s*\[\s*\{.*"filepath"', re.S)
_DETECTION_FORMAT = "detections with a label and a bounding_box of 4 numbers from 0 to 1"


class FiftyOneReader(AnnotationFileReader, ShapeReader):
    format_name = "FiftyOne"

    @staticmethod
    def is_annotation_file(path: Path) -> bool:
        text = read_file_start(path, ".json")
        return bool(_SIGNATURE.search(text)) and (
            '"bounding_box"' in text or path.stem.lower() in ("labels", "samples")
        )

    def read_labeled_images(self, source: list[Path], require_images: bool) -> LabeledImages:
        content, entries = read_json(path := self.get_annotation_path(source)), []
        with shapes.report_invalid_entry(str(path), "a list of samples with a filepath, or labels by image"):
            class_names = list(map(shapes.parse_name, content.get("classes") or []))
            samples = (
                _list_samples(content["samples"], path)
                if "samples" in content
                else _list_labels(content["labels"], path)
            )
        for name, detections in samples:
            with shapes.report_invalid_entry(f"{path}, image {name}", _DETECTION_FORMAT):
                objects = [
                    _parse_detection(entry, class_names, f"image {name}") for entry in detections or []
                ]
            entries.append((name, ImageLabels(path, objects, is_normalized=True)))
        return LabeledImages(path, self.index_by_image_path(path, entries, require_images), {}, class_names)


def _list_labels(labels: dict[str, Any], path: Path) -> list[tuple[str, Any]]:
    """Return (image name, detections). The keys of `labels` are paths under data/, without the suffix."""
    directory = path.parent / "data"
    images = list_files_recursive(directory, IMAGE_SUFFIXES) if directory.is_dir() else []
    names = {image.relative_to(directory).with_suffix("").as_posix(): str(image) for image in images}
    return [(names.get(key.replace("\\", "/"), key), detections) for key, detections in labels.items()]


def _list_samples(samples: list[dict[str, Any]], path: Path) -> list[tuple[str, Any]]:
    """Return (image name, detections), from the field ground_truth or else the only field of detections."""
    fields = {
        key
        for sample in samples
        for key, value in sample.items()
        if isinstance(value, dict) and "detections" in value
    }
    if len(fields) != 1 and "ground_truth" not in fields:
        raise UserError(
            f"{path} has the detection fields {sorted(fields)}. Export one, or name one ground_truth."
        )
    field = "ground_truth" if "ground_truth" in fields else fields.pop()
    return [
        (shapes.parse_name(sample["filepath"]), (sample.get(field) or {}).get("detections"))
        for sample in samples
    ]


def _parse_detection(entry: dict[str, Any], class_names: list[str], location: str) -> Shape:
    label, (x, y, width, height) = entry["label"], map(float, entry["bounding_box"])
    if max(x, y, width, height) >= 1.5 or min(width, height) < 0:
        raise ValueError
    name = shapes.parse_name(label) if isinstance(label, str) or not class_names else None
    if name is None or (
        class_names and name not in class_names and name.isdecimal()
    ):  # an index into the list
        name = dict(enumerate(class_names))[int(label) if name else label]
    is_crowd = (entry.get("iscrowd") or (entry.get("attributes") or {}).get("iscrowd")) in (1, "1")
    return Shape(name, location, shapes.enclose_points([(x, y), (x + width, y + height)]), "", is_crowd)
