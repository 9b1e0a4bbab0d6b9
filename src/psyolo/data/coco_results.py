"""The parser of detections in JSON: COCO's list of results, or a whole COCO file with scores."""

import logging
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from psyolo.data.formats.raw_annotations import MAX_COORDINATE, is_ignored_region
from psyolo.data.formats.shapes import report_invalid_entry
from psyolo.data.split import ClassMapping, Split, map_class_names
from psyolo.errors import UserError
from psyolo.utils.file_io import check_file_size, read_json

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 2_000_000_000
_UNKNOWN_LABEL = -2  # -1 is a known category that is not scored
_CHUNK_LENGTH = 2**16  # characters; the entries of one chunk stay in the CPU cache
_ENTRY_BOUNDARY = re.compile(r"\}[ \t\n\r]*,[ \t\n\r]*\{")

type _EntryKey = tuple[Any, Any, Any, Any]  # category_name, category_id, file_name, image_id


class _CocoEntry(msgspec.Struct, gc=False, kw_only=True):
    """The fields are in the usual order of files, which msgspec looks up fastest."""

    image_id: int | float | str | None = None
    file_name: int | str | None = None
    category_id: int | float | None = None
    category_name: int | str | None = None
    bbox: tuple[float, float, float, float]
    score: float


def read_coco_rows(path: Path, split: Split, class_map: ClassMapping) -> tuple[np.ndarray, bool]:
    """Return the rows [N, 7] (xywh, score, label, image index) of `path`, and whether it names classes.

    If it does, the labels are those of `split.map_classes(class_map)`, and otherwise those of `split`.
    """
    check_file_size(path, MAX_JSON_BYTES)
    try:
        rows, keys = _tabulate_entries(chain.from_iterable(_decode_chunks(path)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        rows, keys = _tabulate_entries(_read_entries(path))
    key_indices = rows[:, 5].astype(np.int64)
    name_counts: Counter[Any] = Counter()
    for (name, *_), entry_count in zip(keys, np.bincount(key_indices).tolist(), strict=True):
        if name is not None:
            name_counts[name] += entry_count
    labels_by_name = match_class_names(path, name_counts, split, class_map)
    split = split.map_classes(class_map) if name_counts and class_map else split
    # If the classes start at 1, category 0 indicates a file that is numbered from 0, so it is rejected.
    labels: dict[Any, int] = {key: label for key, label in split.categories.items() if key or label >= 0}
    find_image = build_image_lookup(split)
    key_labels = [labels_by_name.get(key[0], labels.get(key[1], _UNKNOWN_LABEL)) for key in keys]
    rows[:, 5] = np.array(key_labels, np.float64)[key_indices]
    rows[:, 6] = np.array([find_image(*key[2:]) for key in keys], np.float64)[key_indices]
    classes = [f"{key} ({split.class_names[label]})" for key, label in labels.items() if label >= 0]
    error_masks = {
        "its image is not in the split. Set file_name or image_id to the image's file name": rows[:, 6] < 0,
        f"expected a category_id from {classes[0]} to {classes[-1]}": rows[:, 5] == _UNKNOWN_LABEL,
        f"bbox and score must be within {MAX_COORDINATE:,}": ~(np.abs(rows[:, :5]) <= MAX_COORDINATE),
    }
    for message, mask in error_masks.items():
        if mask.any():
            raise UserError(f"{path}, detection {mask.nonzero()[0][0] + 1}: {message}.")
    return rows, bool(name_counts)


def match_class_names(
    path: Path, name_counts: Counter[Any], split: Split, class_map: ClassMapping
) -> dict[Any, int]:
    """Return the label in `split.map_classes(class_map)` of each class name in `path`, or -1 if not scored.

    An unknown name raises a UserError if it could be another name for a class without detections.
    """
    if not name_counts:
        return {}
    split = split.map_classes(class_map) if class_map else split
    split_labels = {name.casefold(): label for label, name in enumerate(split.class_names)}
    new_names, indices = map_class_names([str(name).strip() or repr(name) for name in name_counts], class_map)
    labels, unknown_names = {}, []
    for name, index in zip(name_counts, indices[:-1].tolist(), strict=True):
        labels[name] = split_labels.get(new_names[index].casefold(), -1) if index >= 0 else -1
        if index >= 0 and labels[name] < 0 and not is_ignored_region(new_names[index]):
            unknown_names.append(name)
    if unknown_names:
        message = f"{path} has classes that the dataset lacks ({', '.join(map(repr, unknown_names[:10]))})"
        if undetected := sorted(set(split.labels[~split.is_crowd].tolist()) - {*labels.values()}):
            names = ", ".join(split.class_names[label] for label in undetected[:10])
            raise UserError(
                f"{message}, and no detection of {names}. Rename or drop classes with `class_map`."
            )
        unscored_count = sum(name_counts[name] for name in unknown_names)
        log.warning(f"{message}. Detections of these classes, which are not scored: {unscored_count:,}.")
    return labels


def _tabulate_entries(entries: Iterable[_CocoEntry]) -> tuple[np.ndarray, list[_EntryKey]]:
    """Return the rows [N, 7] (xywh, score, key index, 0), and the distinct keys.

    Many entries share a key, so classes and images are looked up once per key.
    """
    key_indices: dict[_EntryKey, int] = defaultdict(count().__next__)
    buffer, pack_row = bytearray(), struct.Struct("6d8x").pack  # faster than NumPy's conversion of lists
    for entry in entries:
        left, top, width, height = entry.bbox
        key_index = key_indices[entry.category_name, entry.category_id, entry.file_name, entry.image_id]
        buffer += pack_row(left, top, width, height, entry.score, key_index)
    # Column-major, because the checks read single columns.
    return np.frombuffer(buffer).reshape(-1, 7).copy("F"), list(key_indices)


def _decode_chunks(path: Path) -> Iterator[list[_CocoEntry]]:
    """Yield the entries of a UTF-8 JSON list in chunks, which is faster than decoding it whole.

    A chunk that is cut inside a string or a nested value is invalid JSON, and raises DecodeError.
    """
    decoder, pending_text = msgspec.json.Decoder(list[_CocoEntry], strict=False), ""
    with path.open(encoding="utf-8-sig", newline="") as file:
        while text := file.read(_CHUNK_LENGTH):
            if boundary := _ENTRY_BOUNDARY.search(text):
                yield decoder.decode(pending_text + text[: boundary.start()] + "}]")
                pending_text, text = "[{", text[boundary.end() :]
            pending_text += text
    yield decoder.decode(pending_text)


def _read_entries(path: Path) -> list[_CocoEntry]:
    """Read what `_decode_chunks` cannot, such as NaN, UTF-16 or a whole COCO file, or locate the error."""
    content = read_json(path, MAX_JSON_BYTES)
    if isinstance(content, dict) and "annotations" in content:
        with report_invalid_entry(str(path), "COCO's lists of annotations, images and categories, with ids"):
            content = _flatten_coco_file(content)
    try:
        return msgspec.convert(content, list[_CocoEntry], strict=False)
    except msgspec.ValidationError as error:
        if not (match := re.search(r"\$\[(\d+)\]", str(error))):
            raise UserError(
                f"{path} is not in COCO's results format, a list of detections, or a COCO file."
            ) from None
        reason = "expected image_id, category_id, score and a bbox of 4 numbers"
        raise UserError(f"{path}, detection {int(match[1]) + 1}: {reason}.") from None


def _flatten_coco_file(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the annotations of a whole COCO file with the names that its own ids stand for."""

    def index_names(key: str, name_key: str) -> dict[str, Any]:
        return {str(entry["id"]).removesuffix(".0"): entry.get(name_key) for entry in content.get(key, [])}

    file_names, class_names = index_names("images", "file_name"), index_names("categories", "name")
    return [
        {
            "file_name": file_names.get(str(entry.get("image_id")).removesuffix(".0")),
            "category_name": class_names.get(str(entry.get("category_id")).removesuffix(".0")),
            **entry,
        }
        for entry in content["annotations"]
    ]


def build_image_lookup(split: Split) -> Callable[[Any, Any], int]:
    """Return a function from an entry's (file_name, image_id) to its image index, or -1.

    Either key can be a file name or path, with or without the suffix. file_name takes precedence.
    """
    indices_by_name: dict[Any, int] = {}
    for index, name in enumerate(split.list_image_names()):
        stem = name.rpartition(".")[0]
        indices_by_name |= {stem: index, name: index}
        if stem.isdecimal() and split.image_ids is None:
            indices_by_name[int(stem)] = index
    image_ids = () if split.image_ids is None else split.image_ids.tolist()
    indices_by_id = {image_id: index for index, image_id in enumerate(image_ids)}

    @cache
    def find_image(file_name: Any, image_id: Any) -> int:
        if file_name is None and image_id in indices_by_id:
            return indices_by_id[image_id]
        name = image_id if file_name is None else file_name
        while isinstance(name, str) and name and name not in indices_by_name:
            name = name.replace("\\", "/").partition("/")[2]  # strip the leading directory
        return indices_by_name.get(name, -1)

    return find_image
