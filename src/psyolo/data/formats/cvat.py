"""CVAT's own XML, for images and for video frames."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from lxml.etree import Element

from psyolo.data.formats import shapes
from psyolo.data.formats.annotation_files import AnnotationFileReader
from psyolo.data.formats.base import normalize_split_name, read_file_start
from psyolo.data.formats.label_directories import SPLIT_NAMES
from psyolo.data.formats.shapes import ImageLabels, LabeledImages, Shape, ShapeReader
from psyolo.data.formats.xml_files import find_text, read_xml
from psyolo.data.image_io import IMAGE_SUFFIXES
from psyolo.errors import UserError
from psyolo.utils.file_io import list_files_recursive

_FRAME_STEM = re.compile(r"frame_(\d+)", re.I)


class CvatReader(AnnotationFileReader, ShapeReader):
    """A project's export has all splits in one file, whose images name their subset."""

    format_name = "CVAT"

    def __init__(
        self, root: Path, sources: Mapping[str, list[Path]], default_split: str | None = None
    ) -> None:
        if sources.keys() == {"default"} and len(paths := sources["default"]) == 1:
            names = {_get_subset_name(image) for image in read_xml(paths[0]).iterchildren("image")}
            if names - {"default"} and not names.isdisjoint(SPLIT_NAMES[:3]):
                sources = {name: _Subset(paths, name) for name in sorted(names)}
        super().__init__(root, sources, default_split)

    @staticmethod
    def is_annotation_file(path: Path) -> bool:
        return bool(re.search(r"<annotations\b", read_file_start(path, ".xml"), re.I))

    def read_labeled_images(self, source: list[Path], require_images: bool) -> LabeledImages:
        root, entries = read_xml(path := self.get_annotation_path(source)), []
        for image in root.iterchildren("image"):
            if isinstance(source, _Subset) and _get_subset_name(image) != source.name:
                continue
            with shapes.report_invalid_entry(f"{path}, line {image.sourceline}", "name, width and height"):
                name = "/".join(filter(None, (image.get("subset"), image.attrib["name"])))
                size = float(image.get("width") or 0), float(image.get("height") or 0)
            objects = [_parse_shape(shape, shape.get("label"), path) for shape in image if shape.tag != "tag"]
            entries.append((name, ImageLabels(path, objects, size)))
        labels = self.index_by_image_path(path, entries or _parse_tracks(root, path), require_images)
        names = dict.fromkeys(find_text(label, "name") for label in root.iterfind("meta/*/labels/label"))
        return LabeledImages(path, labels, {}, list(names))


class _Subset(list[Path]):
    """The annotation file of a project, restricted to the images of the split `name`."""

    def __init__(self, paths: list[Path], name: str) -> None:
        super().__init__(paths)
        self.name = name


def _get_subset_name(image: Element) -> str:
    return normalize_split_name(image.get("subset") or "default")


def _parse_tracks(root: Element, path: Path) -> list[tuple[str, ImageLabels]]:
    """Return the labels of each exported video frame. CVAT writes the interpolated shapes of every frame."""
    frames = defaultdict(list)
    for shape in root.iterfind("track/*[@frame]"):
        if shape.get("outside") != "1":
            frames[shape.get("frame", "").lstrip("0")].append(
                _parse_shape(shape, shape.getparent().get("label"), path)
            )
    images = list_files_recursive(path.parent, IMAGE_SUFFIXES)
    numbers = {
        str(image): match[1].lstrip("0") for image in images if (match := _FRAME_STEM.fullmatch(image.stem))
    }
    if len(set(numbers.values())) < len(numbers) or not frames.keys() <= set(numbers.values()):
        raise UserError(
            f"{path} requires one image named frame_NUMBER per frame. Export one task, with its images."
        )
    return [(name, ImageLabels(path, frames[number])) for name, number in numbers.items()]


def _parse_shape(element: Element, label: str | None, path: Path) -> Shape:
    location = f"line {element.sourceline}"

    def parse_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name].replace(",", ".")) for name in names]

    with shapes.report_invalid_entry(
        f"{path}, {location}", f"a label and the coordinates of a {element.tag}"
    ):
        [degrees] = parse_numbers("rotation") if element.get("rotation") else [0]
        box, conversion = None, shapes.SKIPPED_SHAPES
        if element.tag == "box":
            box = shapes.enclose_points([parse_numbers("xtl", "ytl"), parse_numbers("xbr", "ybr")])
            box, conversion = (
                shapes.enclose_rotated_box(box, degrees),
                shapes.ROTATED_BOXES if degrees else "",
            )
        elif element.tag == "polygon":
            points = [point.split(",") for point in element.attrib["points"].strip("; ").split(";")]
            box, conversion = shapes.enclose_points(points), shapes.POLYGONS
        elif element.tag == "mask":
            x, y, width, height = parse_numbers("left", "top", "width", "height")
            box, conversion = shapes.enclose_points([(x, y), (x + width, y + height)]), shapes.POLYGONS
        elif element.tag == "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            box, conversion = shapes.enclose_ellipse(x, y, radius_x, radius_y, degrees), shapes.ELLIPSES
        name = shapes.parse_name(label) if box else ""
        return Shape(name, location, box, conversion, False, element.get("occluded") == "1")
