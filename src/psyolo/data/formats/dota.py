"""DOTA: one text file per image, with four corners, a class name and a difficulty flag per row."""

import re
from pathlib import Path

from psyolo.data.formats import shapes
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.delimited_text import read_fields
from psyolo.data.formats.label_directories import LABEL_DIRECTORIES, LabelDirectoryReader
from psyolo.data.formats.raw_annotations import MAX_BOXES_PER_IMAGE
from psyolo.data.formats.shapes import ImageLabels, Shape

_ROW = re.compile(r'^[ "]*+(?:-?\d[\d.]*+[ \t,;"]++){8,16}+[^\W\d]', re.M)
_HEADER_FIELD = re.compile(r"[a-z ]+:|x1$", re.I)  # imagesource:GoogleEarth, gsd:0.1, or column names
_ROW_FORMAT = "x and y of four corners, then a class name and optionally 0 or 1 for difficult"


class DotaReader(LabelDirectoryReader):
    format_name, label_suffix, label_directories = "DOTA", ".txt", ("labeltxt", *LABEL_DIRECTORIES)

    @staticmethod
    def is_label_file(path: Path) -> bool:
        return path.parent.name.lower() == "labeltxt" or bool(_ROW.search(read_file_start(path, ".txt")))

    @staticmethod
    def read_label_file(path: Path) -> ImageLabels:
        objects = []
        for line_number, fields in read_fields(path, MAX_BOXES_PER_IMAGE):
            if _HEADER_FIELD.match(fields[0]):
                continue
            with shapes.report_invalid_entry(f"{path}, line {line_number}", _ROW_FORMAT):
                # The name ends before the next number, which is the flag.
                end = next(
                    (index for index in range(9, len(fields)) if fields[index][0].isdigit()), len(fields)
                )
                name, is_difficult = (
                    shapes.parse_name(" ".join(fields[8:end])),
                    any(map(float, fields[end : end + 1])),
                )
                box = shapes.enclose_points(zip(fields[0:8:2], fields[1:8:2], strict=True))
            objects.append(Shape(name, f"line {line_number}", box, shapes.ROTATED_BOXES, is_difficult))
        return ImageLabels(path, objects)
