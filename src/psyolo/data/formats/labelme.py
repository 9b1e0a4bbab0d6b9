"""LabelMe and its derivatives, such as X-AnyLabeling: one JSON file per image."""

import math
import re
from pathlib import Path
from typing import Any

from psyolo.data.formats import shapes
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.label_directories import LabelDirectoryReader
from psyolo.data.formats.shapes import ImageLabels, Shape
from psyolo.utils.file_io import read_json

_SKIPPED_TYPES = ("point", "points", "line", "linestrip")
_CONVERSIONS = {"rectangle": "", "rotation": shapes.ROTATED_BOXES, "oriented_rectangle": shapes.ROTATED_BOXES}


class LabelMeReader(LabelDirectoryReader):
    format_name, label_suffix = "LabelMe", ".json"

    @staticmethod
    def is_label_file(path: Path) -> bool:
        return bool(re.search(r'"shapes"\s*:|"imageData"\s*:', read_file_start(path, ".json")))

    @staticmethod
    def read_label_file(path: Path) -> ImageLabels:
        content, objects = read_json(path), []
        with shapes.report_invalid_entry(str(path), "LabelMe's list of shapes, imageWidth and imageHeight"):
            size = float(content.get("imageWidth") or 0), float(content.get("imageHeight") or 0)
            for number, entry in enumerate(content["shapes"], 1):
                with shapes.report_invalid_entry(
                    f"{path}, shape {number}", "a label and a list of [x, y] points"
                ):
                    objects.append(_parse_shape(entry, f"shape {number}"))
        return ImageLabels(path, objects, size)


def _parse_shape(entry: dict[str, Any], location: str) -> Shape:
    name, shape_type = shapes.parse_name(entry["label"]), (entry.get("shape_type") or "polygon").lower()
    if shape_type in _SKIPPED_TYPES:
        return Shape(name, location, None, shapes.SKIPPED_SHAPES)
    box, conversion = shapes.enclose_points(entry["points"]), _CONVERSIONS.get(shape_type, shapes.POLYGONS)
    if shape_type == "circle":  # the center, and a point on the circle
        radius, (x, y) = math.hypot(box[2] - box[0], box[3] - box[1]), map(float, entry["points"][0])
        box, conversion = shapes.enclose_ellipse(x, y, radius, radius), shapes.ELLIPSES
    return Shape(
        "DontCare" if name == "__ignore__" else name,
        location,
        box,
        conversion,
        entry.get("difficult") is True,
    )
