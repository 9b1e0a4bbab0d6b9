"""Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image size."""

import re
from pathlib import Path
from typing import Any

from psyolo.data.formats import shapes
from psyolo.data.formats.annotation_files import AnnotationFileReader
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.shapes import ImageLabels, LabeledImages, Shape, ShapeReader
from psyolo.data.image_io import IMAGE_SUFFIXES
from psyolo.utils.file_io import read_json

_SIGNATURE = re.compile(r'\s*\[\s*\{.*"(original_width|was_cancelled|annotation_id)"', re.S)
_TASK_FORMAT = "one image, and regions with a label, coordinates, original_width and original_height"


class LabelStudioReader(AnnotationFileReader, ShapeReader):
    format_name = "Label Studio"

    @staticmethod
    def is_annotation_file(path: Path) -> bool:
        return bool(_SIGNATURE.match(read_file_start(path, ".json")))

    def read_labeled_images(self, source: list[Path], require_images: bool) -> LabeledImages:
        tasks, entries = read_json(path := self.get_annotation_path(source)), {}
        annotation_count = skipped_count = 0
        for number, task in enumerate(tasks, 1):
            with shapes.report_invalid_entry(f"{path}, task {number}", _TASK_FORMAT):
                if not (annotations := _list_annotations(task)):
                    skipped_count += 1
                    continue
                [name] = {value for value in task.get("data", task).values() if _is_image_name(value)} or [
                    task.get("data", task)["image"]
                ]
                objects = [
                    _parse_region(region, f"task {number}")
                    for region in annotations[-1]
                    if "original_width" in region
                ]
                labels = ImageLabels(path, [*filter(None, objects)], is_normalized=True)
                # JSON-MIN repeats a task for each of its annotations.
                entries[task.get("id", -number), name] = shapes.parse_name(name), labels
                annotation_count += len(annotations)
        warning_counts = {
            "tasks without a submitted annotation, skipped": skipped_count,
            "earlier annotations of a task, skipped": annotation_count - len(entries),
        }
        return LabeledImages(
            path, self.index_by_image_path(path, [*entries.values()], require_images), warning_counts
        )


def _is_image_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(tuple(IMAGE_SUFFIXES))


def _list_annotations(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """Return the regions of each submitted annotation, oldest first, in the flat form of JSON-MIN."""
    if "data" not in task:
        regions = [
            item
            for value in task.values()
            if isinstance(value, list)
            for item in value
            if isinstance(item, dict)
        ]
        return [regions] if regions or task.get("annotation_id") else []
    annotations = [entry for entry in task.get("annotations", []) if not entry.get("was_cancelled")]
    annotations.sort(key=lambda entry: entry.get("updated_at") or "")
    results = (entry["result"] for entry in annotations)
    return [[region | region.get("value", {}) for region in result] for result in results]


def _parse_region(region: dict[str, Any], location: str) -> Shape | None:
    """Return a shape with a normalized box, or None for a result without a class, such as a choice."""
    if not (names := next((value for key, value in region.items() if key.endswith("labels")), None)):
        return None
    name, degrees = shapes.parse_name(names[0]), float(region.get("rotation") or 0)
    width, height = float(region["original_width"]), float(region["original_height"])

    def convert_to_pixels(x: Any, y: Any) -> tuple[float, float]:
        return float(x) * width / 100, float(y) * height / 100

    if "points" in region:
        box, conversion = (
            shapes.enclose_points(convert_to_pixels(*point) for point in region["points"]),
            shapes.POLYGONS,
        )
    elif "radiusX" in region:
        center, radii = (
            convert_to_pixels(region["x"], region["y"]),
            convert_to_pixels(region["radiusX"], region["radiusY"]),
        )
        box, conversion = shapes.enclose_ellipse(*center, *radii, degrees), shapes.ELLIPSES
    elif "height" in region:
        (x, y), size = (
            convert_to_pixels(region["x"], region["y"]),
            convert_to_pixels(region["width"], region["height"]),
        )
        box = shapes.enclose_rotated_box((x, y, x + size[0], y + size[1]), degrees, pivot=(x, y))
        conversion = shapes.ROTATED_BOXES if degrees else ""
    else:
        return Shape(name, location, None, shapes.SKIPPED_SHAPES)
    return Shape(
        name, location, (box[0] / width, box[1] / height, box[2] / width, box[3] / height), conversion
    )
