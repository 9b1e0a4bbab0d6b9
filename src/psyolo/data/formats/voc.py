"""Pascal VOC: one XML file per image, with the polygons and rotated boxes of its dialects."""

import contextlib
import math
import re
from pathlib import Path

from lxml.etree import Element

from psyolo.data.formats import shapes
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.delimited_text import AMBIGUOUS_COMMA, format_ambiguous_separator
from psyolo.data.formats.label_directories import LabelDirectoryReader
from psyolo.data.formats.raw_annotations import MAX_COORDINATE
from psyolo.data.formats.shapes import Box, ImageLabels, LabeledImages, Shape
from psyolo.data.formats.xml_files import REPLACEMENT_CHARACTER, find_text, read_xml
from psyolo.errors import UserError

_TRUE_VALUES = ("1", "1.0", "true", "yes")
# HIT-UAV's XML files have no class list. This order gives the category ids of its JSON files.
_HIT_UAV_CLASSES = ("Person", "Car", "Bicycle", "OtherVehicle", "DontCare")
_HIT_UAV_DATABASE = "The pegasus Database"
_VERTEX_TAG = re.compile(r"x\d*")


class VocReader(LabelDirectoryReader):
    format_name, label_suffix = "VOC", ".xml"

    @staticmethod
    def is_label_file(path: Path) -> bool:
        return bool(re.search(r"<(\w+:)?annotation\b", read_file_start(path, ".xml"), re.I))

    @staticmethod
    def read_label_file(path: Path) -> ImageLabels:
        root = read_xml(path)
        if root.tag != "annotation":
            raise UserError(f"{path} is not a Pascal VOC file: its root element is not <annotation>.")
        database, objects = find_text(root, "source/database"), []
        for element in root.iterchildren("object"):
            if find_text(element, "deleted") == "1":  # the LabelMe web tool keeps deleted objects
                continue
            name, location = find_text(element, "name"), f"{path}, line {element.sourceline}"
            with shapes.report_invalid_entry(location, f"a shape within {MAX_COORDINATE:,} pixels"):
                box, conversion = _parse_shape(element, path)
            if not name:
                raise UserError(f"{location}: expected a name.")
            if REPLACEMENT_CHARACTER in name:
                raise UserError(f"{location}: the class name is not UTF-8. Save the file as UTF-8.")
            # HIT-UAV's JSON files treat its difficult objects as regular objects.
            is_crowd = (
                find_text(element, "difficult").lower() in _TRUE_VALUES and database != _HIT_UAV_DATABASE
            )
            is_occluded = find_text(element, "occluded").lower() in _TRUE_VALUES
            line = f"line {_find_line_number(element, 'name')}"
            objects.append(Shape(name, line, box, conversion, is_crowd, is_occluded))
        tags = ("size/width", "size/height")
        width, height = (_parse_number(root, tag, path) if find_text(root, tag) else 0 for tag in tags)
        return ImageLabels(path, objects, (width, height), database=database)

    def read_labeled_images(self, source: Path, require_images: bool) -> LabeledImages:
        images = super().read_labeled_images(source, require_images)
        conversions = [shape.conversion for file in images.labels.values() if file for shape in file.shapes]
        if (count := conversions.count(shapes.SWAPPED_CORNERS)) > max(len(conversions) / 2, 10):
            raise UserError(
                f"{source}: {count:,} of {len(conversions):,} boxes have xmax < xmin or ymax < ymin. "
                "Check for width and height in place of xmax and ymax."
            )
        return images

    def infer_categories(self, train: LabeledImages) -> dict[int, str]:
        categories = super().infer_categories(train)
        is_hit_uav = {file.database for file in train.labels.values() if file} == {_HIT_UAV_DATABASE}
        return (
            dict(enumerate(_HIT_UAV_CLASSES))
            if is_hit_uav and {*categories.values()} <= {*_HIT_UAV_CLASSES}
            else categories
        )


def _parse_shape(element: Element, path: Path) -> tuple[Box | None, str]:
    """Return the box of an <object>, and the key of `warning_counts` for its conversion."""
    container = "segm/box" if element.find("segm/box") is not None else "bndbox"
    if element.find(f"{container}/xmin") is None:
        if element.find("robndbox") is not None:  # roLabelImg, with the angle in radians
            x, y, w, h, angle = (
                _parse_number(element, f"robndbox/{tag}", path) for tag in ("cx", "cy", "w", "h", "angle")
            )
            box = x - w / 2, y - h / 2, x + w / 2, y + h / 2
            return shapes.enclose_rotated_box(box, math.degrees(angle)), shapes.ROTATED_BOXES
        # A vertex is <x1> and <y1>, or <pt> with <x> and <y>.
        vertices = [
            (node.getparent(), node.tag) for node in element.iter("*") if _VERTEX_TAG.fullmatch(node.tag)
        ]
        points = [[_parse_number(parent, axis + tag[1:], path) for axis in "xy"] for parent, tag in vertices]
        if points:
            return (
                (shapes.enclose_points(points), shapes.POLYGONS)
                if len(points) > 1
                else (None, shapes.SKIPPED_SHAPES)
            )
    x1, y1, x2, y2 = (
        _parse_number(element, f"{container}/{tag}", path) for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    return shapes.enclose_points([(x1, y1), (x2, y2)]), shapes.SWAPPED_CORNERS if x2 < x1 or y2 < y1 else ""


def _find_line_number(parent: Element, tag_path: str) -> int:
    """Return the line number of the element at `tag_path`, or of `parent` if there is none."""
    return next(parent.iterfind(tag_path), parent).sourceline


def _parse_number(parent: Element, tag_path: str, path: Path) -> float:
    text = find_text(parent, tag_path)
    if not (is_ambiguous := AMBIGUOUS_COMMA.fullmatch(text)):
        with contextlib.suppress(ValueError):
            if abs(value := float(text.replace(",", "."))) <= MAX_COORDINATE:
                return value
    expectation = f"expected <{tag_path.rpartition('/')[2]}> with a number within {MAX_COORDINATE:,}."
    reason = format_ambiguous_separator(text) if is_ambiguous else expectation
    raise UserError(f"{path}, line {_find_line_number(parent, tag_path)}: {reason}")
