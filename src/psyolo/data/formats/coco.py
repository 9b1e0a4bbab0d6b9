"""COCO JSON, as COCO, Roboflow, CVAT, Label Studio, FiftyOne and HIT-UAV write it."""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from psyolo.data.formats.annotation_files import MAX_JSON_BYTES, AnnotationFileReader
from psyolo.data.formats.base import read_file_start
from psyolo.data.formats.json_location import find_entry_line
from psyolo.data.formats.raw_annotations import MAX_COORDINATE, RawAnnotations, check_class_names
from psyolo.data.formats.shapes import ENTRY_ERRORS, ROTATED_BOXES, enclose_rotated_box, report_invalid_entry
from psyolo.data.image_io import ImageHeader, apply_exif_orientation, read_header
from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.ops.boxes_numpy import xywh_to_xyxy
from psyolo.ops.ragged import argsort_stable
from psyolo.utils.file_io import check_file_size, decode_text, read_json

_OTHER_FILES = re.compile(r"captions|keypoints|panoptic|stuff|image_info|^(notes|metadata|samples)\.json")
# A top-level list, such as detection results, and the first keys of LabelMe's and FiftyOne's files.
_OTHER_FORMATS = re.compile(
    r'\s*\[\s*[{\]]|(?!.*"(images|categories|bbox)").*"(shapes|imageData|labels|samples)"\s*:', re.S
)
_ANNOTATION_KEYS = ("annotations", "annotation")  # HIT-UAV uses the second
_SCALAR_TYPES = (int, float, str)


class CocoReader(AnnotationFileReader):
    format_name = "COCO"

    @staticmethod
    def is_annotation_file(path: Path) -> bool:
        is_candidate = path.suffix.lower() == ".json" and not _OTHER_FILES.search(path.name.lower())
        return is_candidate and not _OTHER_FORMATS.match(read_file_start(path, ".json"))

    @staticmethod
    def confirm_annotation_file(path: Path) -> bool:
        check_file_size(path, MAX_JSON_BYTES)
        return '"categories"' in decode_text(path.read_bytes(), "replace")

    def read_split_with_train_classes(self, name: str, *, require_images: bool = True) -> Split:
        split, has_train = self.read_split(name, require_images=require_images), "train" in self.split_sources
        return split.remap_classes(self.read_split("train", require_images=False)) if has_train else split

    def read_raw_annotations(self, source: list[Path], require_images: bool) -> RawAnnotations:
        content = read_json(path := self.get_annotation_path(source), MAX_JSON_BYTES)
        images, annotations, categories = (
            _get_list(content, path, *keys) for keys in (["images"], _ANNOTATION_KEYS, ["categories"])
        )
        image_ids, names, sizes = _parse_images(images, path)
        class_names = _parse_categories(categories, annotations, path)
        rows, image_indices, rotated_count = _parse_annotations(annotations, image_ids, class_names, path)
        rows, counts = rows[argsort_stable(image_indices)], np.bincount(image_indices, minlength=len(names))

        paths = self.find_image_paths(path, names, require_images or min(map(min, sizes), default=1) < 1)
        headers = list(map(read_header, paths)) if paths else [ImageHeader(*size) for size in sizes]
        paths = paths or [self.root / name for name in names]
        for index, image_rows in enumerate(np.split(rows, counts.cumsum())[:-1]):
            apply_exif_orientation(image_rows, sizes[index], headers[index], paths[index], path)
        id_array = np.array(image_ids, object)
        return RawAnnotations(
            path, paths, headers, rows, counts, class_names, (), id_array, {ROTATED_BOXES: rotated_count}
        )


def _parse_integer(value: Any) -> int:
    """Accept 3, 3.0 and "3", all of which occur in exports."""
    if isinstance(value, bool) or float(value) % 1:
        raise ValueError
    return value if isinstance(value, int) else int(float(value))


def _parse_optional_number(value: Any) -> float:
    """Return 0 for a `value` that is absent or not a finite number."""
    try:
        return number if math.isfinite(number := float(value or 0)) else 0
    except ENTRY_ERRORS:
        return 0


def _normalize_image_id(image_id: Any) -> str:
    return str(image_id).removesuffix(".0")


def _locate_annotation(entries: list[Any], index: int, path: Path) -> str:
    """Format an annotation's location. It includes the id, because many COCO files are a single line."""
    entry = entries[index]
    has_id = isinstance(entry, dict) and isinstance(entry.get("id"), int | str)
    location = f"{path}, line {find_entry_line(path, _ANNOTATION_KEYS, index)}, annotation {index + 1}"
    return location + (f" (id {entry['id']!r:.40})" if has_id else "")


def _locate_image(index: int, path: Path) -> str:
    return f"{path}, line {find_entry_line(path, ['images'], index)}, image {index + 1}"


def _get_list(content: Any, path: Path, *keys: str) -> list[Any]:
    for key in keys:
        if isinstance(content, dict) and isinstance(content.get(key), list):
            return content[key]
    raise UserError(f"{path} is not a COCO dataset: it has no list of {keys[0]}.")


def _parse_images(entries: list[Any], path: Path) -> tuple[list[Any], list[str], list[tuple[int, int]]]:
    """Return the image ids, file names and declared sizes, sorted by file name as in the other formats."""
    images: dict[str, tuple[Any, tuple[int, int]]] = {}
    seen_ids = set()
    for index, entry in enumerate(entries):
        try:
            name = (entry.get("file_name") or entry["filename"]).replace("\\", "/")
            size = int(float(entry.get("width") or 0)), int(float(entry.get("height") or 0))
            if "\0" in name or max(map(abs, size)) > MAX_COORDINATE or type(entry["id"]) not in _SCALAR_TYPES:
                raise ValueError
        except ENTRY_ERRORS:
            raise UserError(f"{_locate_image(index, path)}: expected id, file_name and size.") from None
        if name in images or _normalize_image_id(entry["id"]) in seen_ids:
            raise UserError(f"{_locate_image(index, path)}: duplicate id or file_name.")
        images[name] = entry["id"], size
        seen_ids.add(_normalize_image_id(entry["id"]))
    names = sorted(images)
    return [images[name][0] for name in names], names, [images[name][1] for name in names]


def _parse_categories(entries: list[Any], annotations: list[Any], path: Path) -> dict[int, str]:
    """Return the class names by category id, in ascending order of id."""
    try:
        if any(type(entry["name"]) not in _SCALAR_TYPES for entry in entries):
            raise TypeError
        names = {_parse_integer(entry["id"]): str(entry["name"]).strip() for entry in entries}
        if len(names) < len(entries):
            raise UserError(f"{path}: two categories have the same id.")
        # Roboflow's first category has no objects, and is only the supercategory of the classes.
        supercategories = {str(entry.get("supercategory")) for entry in entries}
        if entries and entries[0].get("supercategory") == "none" and entries[0]["name"] in supercategories:
            first_id = next(iter(names))
            if all(_parse_integer(annotation["category_id"]) != first_id for annotation in annotations):
                del names[first_id]
    except ENTRY_ERRORS:
        raise UserError(
            f"{path}: expected an id and a name in each category, and a category_id in each annotation."
        ) from None
    check_class_names(names.values(), path)
    return dict(sorted(names.items()))


def _parse_annotations(
    entries: list[Any], image_ids: list[Any], class_names: dict[int, str], path: Path
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return `RawAnnotations.rows` [N, 8] in file order, image indices [N], and the rotated count."""
    labels = {category_id: label for label, category_id in enumerate(class_names)}
    image_indices = {_normalize_image_id(image_id): index for index, image_id in enumerate(image_ids)}
    find_label = lru_cache(None, typed=True)(lambda category_id: labels.get(_parse_integer(category_id), -1))
    rows = np.empty((len(entries), 10))
    for index, entry in enumerate(entries):
        try:
            [left, top, width, height] = entry["bbox"] if isinstance(entry["bbox"], list) else []
            is_occluded, degrees = 0.0, 0.0
            if isinstance(attributes := entry.get("attributes"), dict):
                is_occluded = attributes.get("occluded") is True
                degrees = _parse_optional_number(attributes.get("rotation"))
            label, is_crowd = find_label(entry["category_id"]), int(entry.get("iscrowd") or 0)
            area = _parse_optional_number(entry.get("area"))
            image_index = image_indices.get(_normalize_image_id(entry["image_id"]), -1)
            rows[index] = left, top, width, height, label, is_crowd, is_occluded, area, image_index, degrees
        except ENTRY_ERRORS:
            location = _locate_annotation(entries, index, path)
            raise UserError(f"{location}: expected image_id, category_id and a bbox of 4 numbers.") from None
    is_invalid_box = ~(np.abs(rows[:, :4]) <= MAX_COORDINATE).all(1) | (rows[:, 2:4] < 0).any(1)
    error_masks = {
        "unknown class: category_id is not among the categories": rows[:, 4] < 0,
        "image_id is not among the images": rows[:, 8] < 0,
        f"bbox must have values within {MAX_COORDINATE:,} and no negative width or height": is_invalid_box,
    }
    for message, mask in error_masks.items():
        if mask.any():
            raise UserError(f"{_locate_annotation(entries, int(mask.argmax()), path)}: {message}.")
    rows[:, :4] = xywh_to_xyxy(rows[:, :4])
    rows[rows[:, 7] <= 0, 7] = np.nan  # some converters write an area of 0 for every object
    # CVAT writes the box before its rotation.
    rotated_indices = np.flatnonzero(rows[:, 9] % 360).tolist()
    for index in rotated_indices:
        with report_invalid_entry(
            f"{path}, annotation {index + 1}", f"a box within {MAX_COORDINATE:,} after its rotation"
        ):
            rows[index, :4] = enclose_rotated_box(tuple(rows[index, :4]), rows[index, 9])
    return rows[:, :8], rows[:, 8].astype(np.int64), len(rotated_indices)
