"""Reading and writing detections: COCO results JSON, VisDrone result files and YOLO rows."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from psyolo.data import coco_results
from psyolo.data.detection_checks import check_box_format, check_class_numbering
from psyolo.data.formats.delimited_text import read_fields, read_label_files, read_list_file
from psyolo.data.formats.visdrone import MAX_RESULT_ROWS, OTHERS_CATEGORY_ID, read_result_rows
from psyolo.data.split import ClassMapping, Split, map_class_names
from psyolo.errors import UserError
from psyolo.ops.boxes_numpy import xywh_to_xyxy, xyxy_to_xywh
from psyolo.ops.ragged import argsort_stable
from psyolo.structures import Detections
from psyolo.utils.file_io import (
    index_files_by_stem,
    list_files_recursive,
    match_file_start,
    read_text,
    write_atomic,
)

log = logging.getLogger(__name__)

_SAVED_COCO_START = rb'\[(\]\Z|\{"image_id": [^{]*?, "file_name": "[^"]*", "category_id": -?\d+, "bbox": \[)'
_SAVED_VISDRONE_START = rb"\Z|(-?[\d.]+(e[-+]\d+)?,){5}\d+,-1,-1\r?\n"
_MAX_YOLO_COLUMNS = 7  # class, box, score and track id


def read_detections(path: Path, split: Split, class_map: ClassMapping | None = None) -> list[Detections]:
    """Read a COCO JSON file, or a directory of VisDrone or YOLO text files, in the image order of `split`.

    With `class_map`, the labels are those of `split.map_classes(class_map)`.
    """
    class_map, class_ids = class_map or {}, split.list_category_ids()
    if not path.exists():
        raise UserError(f"There is no file or directory at {path}.")
    if path.is_dir() and not _has_yolo_rows(path):
        rows, has_names, is_ordered = _read_visdrone_results(path, split), False, True
        class_ids = [label + 1 for label in range(len(class_ids))]
    elif path.is_dir():
        (rows, has_names), is_ordered = _read_yolo_results(path, split, class_map), False
        class_ids = list(range(len(class_ids)))
    elif path.suffix.lower() == ".json":
        (rows, has_names), is_ordered = coco_results.read_coco_rows(path, split, class_map), False
    else:
        raise UserError(
            f"{path} is neither a COCO .json file nor a directory of VisDrone or YOLO text files."
        )
    check_box_format(path, rows, split)
    if not has_names:
        check_class_numbering(path, rows, split, class_ids)
        rows[:, 5] = map_class_names(split.class_names, class_map)[1][rows[:, 5].astype(np.int64)]
    boxes, scores = xywh_to_xyxy(rows[:, :4]), rows[:, 4]
    labels, image_indices = rows.T[5:].astype(np.int64)
    offsets = np.bincount(image_indices, minlength=len(split)).cumsum()
    image_rows = np.split(argsort_stable(image_indices), offsets[:-1])
    # The VisDrone protocol's limits keep the first rows, and only its own files have a meaningful order.
    if not is_ordered:
        image_rows = [indices[(-scores[indices]).argsort(kind="stable")] for indices in image_rows]
    return [Detections(boxes.take(indices, 0), scores[indices], labels[indices]) for indices in image_rows]


def write_coco_results(path: Path, split: Split, detections: Sequence[Detections]) -> None:
    """Write `detections`, one entry per image of `split`, as COCO results with an extra file_name key."""
    names, categories = split.list_image_names(), split.list_category_ids()
    ids = [name.rpartition(".")[0] for name in names] if split.image_ids is None else split.image_ids.tolist()
    entries = []
    for image_id, name, image_detections in zip(ids, names, detections, strict=True):
        image_fields = {"image_id": image_id, "file_name": name}
        for box, score, label in list_coco_rows(image_detections):
            if label >= 0:
                entries.append(image_fields | {"category_id": categories[label], "bbox": box, "score": score})
    write_atomic(path, json.dumps(entries))  # msgspec cannot encode file names that are not valid UTF-8


def write_visdrone_results(directory: Path, split: Split, detections: Sequence[Detections]) -> None:
    """Write one VisDrone result file per image of `split` into `directory`."""
    for path, image_detections in zip(list_visdrone_result_paths(directory, split), detections, strict=True):
        write_atomic(path, format_visdrone_rows(image_detections), durable=False)


def list_visdrone_result_paths(directory: Path, split: Split) -> list[Path]:
    """Return the files that `write_visdrone_results` writes, or raise a UserError if it cannot."""
    return [directory / f"{stem}.txt" for stem in _list_result_stems(split)]


def is_saved_results(path: Path) -> bool:
    """Return whether `path` starts as `write_coco_results` or `write_visdrone_results` writes it."""
    return match_file_start(path, _SAVED_VISDRONE_START if path.suffix == ".txt" else _SAVED_COCO_START)


def format_visdrone_rows(detections: Detections) -> str:
    """Return one image's result file, by descending score: the toolkit's limits keep the first rows."""
    rows = sorted(list_coco_rows(detections), key=lambda row: -row[1])
    return "".join(
        f"{x},{y},{width},{height},{score},{label + 1 or OTHERS_CATEGORY_ID},-1,-1\n"
        for (x, y, width, height), score, label in rows
    )


def format_yolo_rows(detections: Detections, image_size: Sequence[int]) -> str:
    """Return a YOLO label file, normalized by `image_size` (width, height). It has no score column."""
    boxes = detections.boxes.astype(np.float64) / [*image_size, *image_size]
    rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]).tolist()
    return "".join(
        f"{label} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
        for label, (x, y, width, height) in zip(detections.labels.tolist(), rows, strict=True)
    )


def check_results_directory(directory: Path, split: Split) -> None:
    """Raise a UserError if `write_visdrone_results` cannot represent `split`, or could overwrite label files.

    Result files have the names of label files, and differ from them only in the last two columns.
    """
    _list_result_stems(split)
    for path in index_files_by_stem(directory, {".txt"}).values():
        if not all(row.endswith(",-1,-1") for row in read_text(path).split()):
            raise UserError(f"{path} is not a result file and could be overwritten. Use another directory.")


def list_coco_rows(detections: Detections) -> list[tuple[list[float], float, int]]:
    """Return (pixel xywh, score, label) per detection, with enough digits to reproduce the metrics."""
    boxes = xyxy_to_xywh(detections.boxes.astype(np.float64)).round(9)
    return list(zip(boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True))


def _list_result_stems(split: Split) -> list[str]:
    stems = [path.stem for path in split.iterate_image_paths()]
    if len(split.class_names) >= OTHERS_CATEGORY_ID or len(set(stems)) < len(stems):
        raise UserError("VisDrone results require at most 10 classes and unique image names. Use COCO JSON.")
    return stems


def _read_visdrone_results(directory: Path, split: Split) -> np.ndarray:
    """Return the rows [N, 7] (xywh, score, label, image index), in file order."""
    paths, stems = index_files_by_stem(directory, {".txt"}), _list_result_stems(split)
    if missing := [stem for stem in stems if stem not in paths]:
        raise UserError(
            f"{directory} has no {missing[0]}.txt: {len(missing)} of the split's {len(stems)} images have no "
            "result file. An image without detections requires an empty file."
        )
    if unexpected := sorted(paths.keys() - set(stems)):
        raise UserError(
            f"{paths[unexpected[0]]} matches no image of the split ({len(unexpected)} such files). "
            "Check `data` and `split`, or remove these files."
        )
    rows, counts = read_result_rows([paths[stem] for stem in stems])
    category_ids, num_classes = rows[:, 5], len(split.class_names)
    if (category_ids == 0).any() and category_ids.max() < num_classes:
        raise UserError(
            f"The files in {directory} use category 0 and never {num_classes}, so the categories appear to "
            "start at 0. Add 1 to each category, or remove the rows of category 0, which are never scored."
        )
    rows[:, 5] = np.where(category_ids <= num_classes, category_ids - 1, -1)
    return np.column_stack([rows[:, :6], np.repeat(np.arange(len(stems)), counts)])


def _list_yolo_files(directory: Path) -> list[Path]:
    return [path for path in list_files_recursive(directory, {".txt"}) if path.name != "classes.txt"]


def _has_yolo_rows(directory: Path) -> bool:
    """Return whether the first row in `directory` has fewer columns than VisDrone's."""
    rows = (
        fields
        for path in _list_yolo_files(directory)
        for _, fields in read_fields(path, MAX_RESULT_ROWS, is_pixels=False)
    )
    fields = next(rows, None)
    return fields is not None and len(fields) <= _MAX_YOLO_COLUMNS


def _read_yolo_results(directory: Path, split: Split, class_map: ClassMapping) -> tuple[np.ndarray, bool]:
    """Return rows and a flag like `read_coco_rows`. A classes.txt in `directory` names the classes."""
    paths, find_image = _list_yolo_files(directory), coco_results.build_image_lookup(split)
    paths_by_image: dict[int, Path] = {}
    for path in paths:
        image_index = find_image(path.relative_to(directory).with_suffix("").as_posix(), None)
        if image_index < 0 or paths_by_image.setdefault(image_index, path) != path:
            raise UserError(
                f"{path} matches no image of the split, or that of another file. Check `data` and `split`."
            )
    names = (
        [name for _, name in read_list_file(directory / "classes.txt")]
        if (directory / "classes.txt").is_file()
        else []
    )
    convert_rows = partial(_convert_yolo_rows, num_classes=len(names) or len(split.categories))
    rows, counts = read_label_files(paths, convert_rows, 6, MAX_RESULT_ROWS)
    if unscored_count := np.isnan(rows[:, 4]).sum():
        log.warning(f"{directory}: rows without a score, which get a score of 1: {unscored_count:,}.")
    image_indices, class_indices = np.repeat(list(paths_by_image), counts), rows[:, 5].astype(np.int64)
    if names:
        name_counts = Counter(np.array(names)[class_indices].tolist())
        labels_by_name = coco_results.match_class_names(directory, name_counts, split, class_map)
        labels = np.array([labels_by_name.get(name, -1) for name in names])[class_indices]
    else:
        labels = np.where(class_indices < len(split.class_names), class_indices, -1)
    boxes = rows[:, :4] * np.tile(split.image_sizes[image_indices], 2)
    # Like the labels, rounded to the pixel values that six-decimal normalized coordinates approximate.
    boxes = xyxy_to_xywh(boxes.round(2))
    return np.column_stack([boxes, np.nan_to_num(rows[:, 4], nan=1), labels, image_indices]), bool(names)


def _convert_yolo_rows(rows: np.ndarray, num_classes: int) -> np.ndarray:
    """Return [N, 6]: normalized xyxy, score or NaN, class index."""
    if not 5 <= rows.shape[1] <= _MAX_YOLO_COLUMNS or np.abs(rows[:, 1:6]).max() >= 1.5:
        raise ValueError(
            "expected YOLO's class index, center x, center y, width, height and score, all but the first "
            "from 0 to 1, or VisDrone's 8 columns"
        )
    if (rows[:, 0] != rows[:, 0].round().clip(0, num_classes - 1)).any():
        raise ValueError(f"unknown class {rows[0, 0]:g}: expected an index from 0 to {num_classes - 1}")
    centers, sizes = rows[:, 1:3], rows[:, 3:5]
    scores = rows[:, 5] if rows.shape[1] > 5 else np.full(len(rows), np.nan)
    return np.column_stack([centers - sizes / 2, centers + sizes / 2, scores, rows[:, 0]])
