"""VisDrone2019-DET in its original layout."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from psyolo.data.formats.base import DatasetReader, find_child_path, list_child_paths
from psyolo.data.formats.delimited_text import read_label_files
from psyolo.data.formats.label_directories import SKIPPED_FILES, UNLABELED_IMAGES, count_skipped_files
from psyolo.data.formats.raw_annotations import MAX_BOXES_PER_IMAGE, MAX_COORDINATE, RawAnnotations
from psyolo.data.image_io import IMAGE_SUFFIXES, ImageHeader, read_header
from psyolo.errors import UserError
from psyolo.ops.boxes_numpy import xywh_to_xyxy
from psyolo.utils.file_io import index_files_by_stem, read_text

CLASS_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
DIRECTORY_PREFIX = "VisDrone2019-DET-"
OTHERS_CATEGORY_ID = 11  # 0 marks ignored regions, and 1 to 10 are CLASS_NAMES
MAX_RESULT_ROWS = 2_000_000  # the most that fit in a file of the maximum size
_ROW_FORMAT = "8 numbers (left, top, width, height, score, category, truncation, occlusion)"


class VisDroneReader(DatasetReader):
    """`split_sources` maps each split to the directory with its `images` and `annotations`."""

    format_name = "VisDrone"

    @classmethod
    def discover(cls, root: Path) -> Self | None:
        prefix = DIRECTORY_PREFIX.lower()
        sources = {
            # "Extract All" on Windows nests an archive's directory in another of the same name.
            name.removeprefix(prefix): find_child_path(path, name) or path
            for name, path in list_child_paths(root).items()
            if name.startswith(prefix) and path.is_dir()
        }
        return cls(root, sources) if sources else None

    def has_annotations(self) -> bool:
        """Return whether any split has an `annotations` directory."""
        return any(find_child_path(directory, "annotations") for directory in self.split_sources.values())

    def read_raw_annotations(self, source: Path, require_images: bool) -> RawAnnotations:
        image_directory = find_child_path(source, "images") or source / "images"
        label_directory = find_child_path(source, "annotations") or source / "annotations"
        if image_paths := index_files_by_stem(image_directory, IMAGE_SUFFIXES):
            headers = {stem: read_header(path) for stem, path in image_paths.items()}
        elif not require_images and (source / "image_sizes.csv").is_file():
            headers = _read_image_sizes(source / "image_sizes.csv")
            image_paths = {stem: image_directory / f"{stem}.jpg" for stem in headers}
        else:
            raise UserError(f"There are no images in {image_directory}.")

        if not (label_paths := index_files_by_stem(label_directory, {".txt"})):
            raise UserError(f"There are no label files in {label_directory}.")
        if orphans := sorted(label_paths.keys() - image_paths.keys()):
            raise UserError(
                f"{label_paths[orphans[0]]} has no image ({len(orphans)} such files). "
                "Add the images, or remove their label files."
            )
        rows, row_counts = read_label_rows([label_paths.get(stem) for stem in image_paths])
        keep_mask = rows[:, 5] != OTHERS_CATEGORY_ID
        rows, image_indices = rows[keep_mask], np.repeat(np.arange(len(headers)), row_counts)[keep_mask]
        return RawAnnotations(
            source_path=label_directory,
            image_paths=list(image_paths.values()),
            headers=list(headers.values()),
            rows=np.column_stack([xywh_to_xyxy(rows[:, :4]), rows[:, 5], rows[:, 4] == 0, rows[:, 7] > 0]),
            row_counts=np.bincount(image_indices, minlength=len(headers)),
            categories=dict(enumerate(["ignored region", *CLASS_NAMES])),
            unscored_category_ids=[OTHERS_CATEGORY_ID],
            warning_counts={
                UNLABELED_IMAGES: len(image_paths) - len(label_paths),
                SKIPPED_FILES: count_skipped_files(image_directory),
                "boxes of the category others, dropped": int((~keep_mask).sum()),
            },
        )


def read_label_rows(paths: Sequence[Path | None]) -> tuple[np.ndarray, list[int]]:
    """Return the rows [N, 8] float64 of the label files at `paths`, and the row count of each file."""
    return read_label_files(paths, _validate_label_rows, 8, MAX_BOXES_PER_IMAGE, is_pixels=True)


def read_result_rows(paths: Sequence[Path]) -> tuple[np.ndarray, list[int]]:
    """Read result files like `read_label_rows`, but accept a negative width or height."""
    return read_label_files(paths, _validate_rows, 8, MAX_RESULT_ROWS, is_pixels=True)


def _validate_rows(rows: np.ndarray) -> np.ndarray:
    is_in_range = rows.shape[1] == 8 and np.abs(rows).max() <= MAX_COORDINATE
    if not is_in_range or (rows[:, 5] != rows[:, 5].round().clip(0, OTHERS_CATEGORY_ID)).any():
        raise ValueError(f"expected {_ROW_FORMAT} within {MAX_COORDINATE:,}, with a category from 0 to 11")
    return rows


def _validate_label_rows(rows: np.ndarray) -> np.ndarray:
    # The flags must be in their columns, which they are not in the video formats or after a stray comma.
    if rows.shape[1] > 8 and np.isin(rows[:, 4], (0, 1)).all() and np.isin(rows[:, 6:8], (0, 1, 2)).all():
        rows = rows[:, :8]
    if _validate_rows(rows)[:, 2:4].min() < 0:
        raise ValueError(f"expected {_ROW_FORMAT} with no negative width or height")
    return rows


def _read_image_sizes(path: Path) -> dict[str, ImageHeader]:
    """Read a CSV file with the columns stem, width and height into headers, sorted by stem."""
    headers = {}
    reader = csv.reader(io.StringIO(read_text(path).replace(";", ",").replace("\t", ",")))
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    column_names = [cell.lower() for cell in next(rows, [])]
    for row in rows:
        cells = dict(zip(column_names, row, strict=False))
        size = [cells.get(name, "") for name in ("width", "height")]
        is_numeric = all(text.isdecimal() and len(text) < 9 for text in size)
        if not ("stem" in cells and is_numeric and all(0 < int(text) <= MAX_COORDINATE for text in size)):
            raise UserError(f"{path}, line {reader.line_num}: expected the columns stem, width and height.")
        headers[cells["stem"]] = ImageHeader(int(size[0]), int(size[1]))
    return dict(sorted(headers.items()))
