"""The base of the formats that label shapes by class name. Every shape becomes its enclosing box."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psyolo.data.formats.base import DatasetReader, find_child_path
from psyolo.data.formats.delimited_text import read_list_file
from psyolo.data.formats.raw_annotations import (
    MAX_COORDINATE,
    RawAnnotations,
    check_class_names,
    is_ignored_region,
)
from psyolo.data.image_io import ImageHeader, apply_exif_orientation, read_header
from psyolo.errors import UserError, format_suggestion

# Keys of `warning_counts`.
POLYGONS = "polygons converted to bounding boxes"
ROTATED_BOXES = "rotated boxes converted to bounding boxes"
ELLIPSES = "ellipses converted to bounding boxes"
SWAPPED_CORNERS = "boxes with swapped corners, reordered"
SKIPPED_SHAPES = "points, lines and other shapes without an area, skipped"
ENTRY_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError)

type Box = tuple[float, float, float, float]  # xyxy


class Shape(NamedTuple):
    class_name: str
    location: str  # within the label file, such as "line 3"
    box: Box | None  # None for a shape that is skipped
    conversion: str = ""  # the key of `warning_counts` that counts this shape
    is_crowd: bool = False
    is_occluded: bool = False


class ImageLabels(NamedTuple):
    path: Path  # the label file
    shapes: list[Shape]
    declared_size: tuple[float, float] = (0, 0)  # (0, 0) if absent
    is_normalized: bool = False  # the boxes are fractions of the image size
    database: str = ""  # Pascal VOC's source/database


class LabeledImages(NamedTuple):
    """The parsed label files of one split."""

    source_path: Path
    labels: dict[Path, ImageLabels | None]  # by image path
    warning_counts: Mapping[str, int]
    class_names: Sequence[str] = ()  # if the label file lists them


class ShapeReader(DatasetReader):
    """Converts shapes to rows. The classes of all splits are a class list, or else the names in train."""

    @abstractmethod
    def read_labeled_images(self, source: Any, require_images: bool) -> LabeledImages:
        """Parse the split at `source`, a value of `split_sources`."""

    def read_raw_annotations(self, source: Any, require_images: bool) -> RawAnnotations:
        is_train = source is self._class_source
        images = self._train_images if is_train else self.read_labeled_images(source, require_images)
        positions = {name.casefold(): position for position, name in enumerate(self._categories.values())}
        headers, tables, warning_counts = [], [], Counter(images.warning_counts)
        for path, labels in images.labels.items():
            if labels and not require_images and min(labels.declared_size) >= 1 and not path.exists():
                header = ImageHeader(int(labels.declared_size[0]), int(labels.declared_size[1]))
            else:
                header = read_header(path)
            rows = self._build_rows(labels, positions) if labels else np.zeros((0, 7))
            if labels:
                rows[:, :4] *= header[:2] * 2 if labels.is_normalized else 1
                rows[:, :4] = rows[:, :4].round(9)
                apply_exif_orientation(rows, labels.declared_size, header, path, labels.path)
                warning_counts.update(shape.conversion for shape in labels.shapes if shape.conversion)
            headers.append(header)
            tables.append(rows)
        rows, counts = np.concatenate([np.zeros((0, 7)), *tables]), list(map(len, tables))
        return RawAnnotations(
            images.source_path,
            list(images.labels),
            headers,
            rows,
            counts,
            self._categories,
            warning_counts=warning_counts,
        )

    def _build_rows(self, labels: ImageLabels, positions: dict[str, int]) -> np.ndarray:
        """Return `RawAnnotations.rows` for one image. `positions` is keyed by casefolded class name."""
        region_position, rows = (
            next(value for name, value in positions.items() if is_ignored_region(name)),
            [],
        )
        for name, location, box, _, *flags in labels.shapes:
            if box is None:
                continue
            if name.casefold() not in positions and not is_ignored_region(name):
                raise UserError(
                    f"{labels.path}, {location}: unknown class '{name}'. "
                    f"{format_suggestion(name, self._categories.values())} "
                    f"If the name is correct, list all classes in {self.root / 'classes.txt'}, one per line."
                )
            rows.append((*box, positions.get(name.casefold(), region_position), *flags))
        return np.array(rows, np.float64).reshape(-1, 7)

    @property
    def _class_source(self) -> Any:
        """The split that defines the classes: train, or else the first."""
        return self.split_sources.get("train", next(iter(self.split_sources.values())))

    @cached_property
    def _train_images(self) -> LabeledImages:
        return self.read_labeled_images(self._class_source, False)

    @cached_property
    def _categories(self) -> dict[int, str]:
        """Class names by category id."""
        if not (list_path := find_child_path(self.root, "classes.txt", "labelmap.txt")):
            return self.infer_categories(self._train_images)
        names = [name for _, name in read_list_file(list_path) if name != "__background__"]
        if list_path.name.lower() == "labelmap.txt":  # CVAT writes name:color:parts:actions
            names = [name.partition(":")[0] for name in names if not name.startswith("background:")]
        return _number_classes(names, list_path)

    def infer_categories(self, train: LabeledImages) -> dict[int, str]:
        """Return the classes that the label file of `train` lists, or else those that it uses, sorted."""
        files = filter(None, train.labels.values())
        counts = Counter(shape.class_name for file in files for shape in file.shapes if shape.box)
        # Among names that differ only in letter case, the most frequent spelling is kept.
        spellings = {name.casefold(): name for name, _ in counts.most_common()[::-1]}
        names = [spellings[key] for key in sorted(spellings) if not is_ignored_region(key)]
        return _number_classes(list(train.class_names) or names, self.root)


def _number_classes(names: list[str], path: Path) -> dict[int, str]:
    check_class_names(names, path)
    return dict(enumerate(names if any(map(is_ignored_region, names)) else [*names, "DontCare"], 1))


@contextmanager
def report_invalid_entry(location: str, expectation: str) -> Iterator[None]:
    """Convert the exceptions that parsing a malformed entry raises to a UserError."""
    try:
        yield
    except ENTRY_ERRORS:
        raise UserError(f"{location}: expected {expectation}.") from None


def parse_name(value: Any) -> str:
    """Return a JSON or XML value as a name. Raises ValueError unless it is a nonempty scalar."""
    if type(value) not in (str, int) or not str(value).strip():
        raise ValueError
    return str(value).strip()


def enclose_points(points: Any) -> Box:
    """Return the box around `points` [N, 2]. Raises ValueError for a value that is not a valid coordinate."""
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if not all(abs(value) <= MAX_COORDINATE for value in xs + ys):
        raise ValueError
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """Return the box around `box` after a clockwise rotation about `pivot`, by default its center."""
    x0, y0 = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in box[::2] for y in box[1::2]]
    return enclose_points(
        (round(x0 + x * cos - y * sin, 9), round(y0 + x * sin + y * cos, 9)) for x, y in offsets
    )


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    """Return the box around the ellipse with the center (x, y), after rotating it by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return enclose_points([(x - width, y - height), (x + width, y + height)])
