"""Format-independent validation and filtering of parsed annotations, and their conversion to a Split."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from psyolo.data.image_io import ImageHeader
from psyolo.data.split import Split
from psyolo.errors import UserError

MAX_BOXES_PER_IMAGE = 50_000
MAX_COORDINATE = 1_000_000
MAX_CLASSES = 10_000
_BOUNDS_TOLERANCE = 0.1  # how far a box may extend past its image, as a fraction of the image size
_IGNORED_REGION_NAMES = {"dontcare", "ignoredregion", "ignoredregions"}
_UNPRINTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


@dataclass(frozen=True)
class RawAnnotations:
    """The parsed annotations of one split, before validation and filtering."""

    source_path: Path  # named in error messages
    image_paths: Sequence[Path]
    headers: Sequence[ImageHeader]
    # [N, 7] float64, grouped by image: pixel xyxy, position in `categories`, is_crowd, is_occluded.
    # COCO appends a column with `area`.
    rows: np.ndarray
    row_counts: Sequence[int] | np.ndarray  # [images]
    categories: Mapping[int, str]  # category id in detection files -> class name
    unscored_category_ids: Sequence[int] = ()  # valid in detection files, but never scored
    image_ids: np.ndarray | None = None  # [images], if the format has ids
    warning_counts: Mapping[str, int] = field(default_factory=dict)  # what the reader dropped or assumed

    def build_split(self) -> Split:
        """Separate the ignored regions, drop and count empty and duplicate boxes, and return the Split."""
        if not self.image_paths:
            raise UserError(f"There are no images in {self.source_path}.")
        if max(self.row_counts) > MAX_BOXES_PER_IMAGE:
            image_path = self.image_paths[int(np.argmax(self.row_counts))]
            raise UserError(f"{image_path} exceeds the limit of {MAX_BOXES_PER_IMAGE:,} boxes per image.")
        headers = np.array([header[:3] for header in self.headers], np.int64)
        image_indices = np.repeat(np.arange(len(headers)), self.row_counts)
        is_class = np.array([not is_ignored_region(name) for name in self.categories.values()], bool)
        category_labels = np.where(is_class, is_class.cumsum() - 1, -1)
        boxes, labels = self.rows[:, :4], category_labels[self.rows[:, 4].astype(np.int64)]
        is_region = labels < 0
        is_empty = ~is_region & (boxes[:, 2:] <= boxes[:, :2]).any(1)
        is_duplicate = ~(is_region | is_empty) & _find_duplicate_rows(image_indices, *self.rows.T[:6])
        keep_mask = ~(is_region | is_empty | is_duplicate)
        if self.rows[keep_mask, 5].all():  # no boxes, or only crowds
            raise UserError(f"The labels of {self.source_path} contain no objects. Expected at least one.")
        outside_count = self._check_coordinates(boxes[keep_mask], headers[image_indices[keep_mask], :2])
        warning_counts = {
            **self.warning_counts,
            "multi-page TIFF files, of which only the first page is read": sum(
                header.page_count > 1 for header in self.headers
            ),
            "empty boxes dropped": int(is_empty.sum()),
            "duplicate boxes dropped": int(is_duplicate.sum()),
            "boxes far outside their image, clipped in training": outside_count,
        }
        counts = [np.bincount(image_indices[mask], minlength=len(headers)) for mask in (keep_mask, is_region)]
        categories = dict(zip(self.categories, category_labels.tolist(), strict=True))
        exact_boxes, has_areas = boxes[keep_mask], self.rows.shape[1] > 7
        rounded_boxes, exact_geometry = exact_boxes.astype(np.float32), None
        if has_areas or (rounded_boxes != exact_boxes).any():
            areas = self.rows[keep_mask, 7] if has_areas else np.full(len(exact_boxes), np.nan)
            exact_geometry = np.column_stack([exact_boxes, areas])
        return Split(
            paths=np.array([str(path) for path in self.image_paths]),
            image_sizes=headers[:, :2].copy(),
            is_16_bit=headers[:, 2] > 0,
            offsets=np.vstack([(0, 0), np.column_stack(counts)]).cumsum(0),
            boxes=rounded_boxes,
            exact_geometry=exact_geometry,
            labels=labels[keep_mask],
            is_crowd=self.rows[keep_mask, 5] > 0,
            is_occluded=self.rows[keep_mask, 6] > 0,
            ignored_regions=boxes[is_region].astype(np.float32),
            class_names=tuple(name for name in self.categories.values() if not is_ignored_region(name)),
            categories=categories | dict.fromkeys(self.unscored_category_ids, -1),
            image_ids=self.image_ids,
            warning_counts={warning: count for warning, count in warning_counts.items() if count},
        )

    def _check_coordinates(self, boxes: np.ndarray, image_sizes: np.ndarray) -> int:
        """Reject boxes in the wrong units or box format. Return how many extend far outside their image."""
        if boxes.max() < 2:
            raise UserError(
                f"{self.source_path}: the maximum box coordinate is {boxes.max():g}, so the boxes appear "
                "normalized. Expected pixel coordinates."
            )
        lower_bounds, upper_bounds = -_BOUNDS_TOLERANCE * image_sizes, (1 + _BOUNDS_TOLERANCE) * image_sizes
        outside_count = int(((boxes[:, :2] < lower_bounds) | (boxes[:, 2:] > upper_bounds)).any(1).sum())
        if outside_count > max(len(boxes) / 2, 10):
            raise UserError(
                f"{self.source_path}: {outside_count:,} of {len(boxes):,} boxes extend far outside their "
                "image. Check for resized images, or for corner coordinates in place of width and height."
            )
        return outside_count


def is_ignored_region(class_name: str) -> bool:
    """Return whether `class_name` marks ignored regions, as "DontCare" and "ignored region" do."""
    return re.sub(r"[\W_]", "", class_name).lower() in _IGNORED_REGION_NAMES


def check_class_names(names: Iterable[str], source_path: Path) -> None:
    """Raise a UserError for an empty, duplicate or unprintable name, or for more than MAX_CLASSES."""
    seen = set()
    for name in names:
        if not name.strip() or name.casefold() in seen or _UNPRINTABLE.search(name):
            raise UserError(f"{source_path}: the class name {name!r} is empty, a duplicate or unprintable.")
        seen.add(name.casefold())
    if len(seen) > MAX_CLASSES:
        raise UserError(f"{source_path} exceeds the limit of {MAX_CLASSES:,} classes.")


def _find_duplicate_rows(*columns: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the rows that equal an earlier row."""
    # Sorting entire rows is slow, so only rows with colliding hashes are compared.
    weights = np.random.default_rng(0).random(len(columns))
    hashes = np.sum([weight * column for weight, column in zip(weights, columns, strict=True)], 0)
    sorted_hashes = np.sort(hashes)
    collisions = np.flatnonzero(np.isin(hashes, sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]))
    colliding_rows = np.column_stack([column[collisions] for column in columns])
    is_duplicate = np.zeros(len(hashes), bool)
    is_duplicate[np.delete(collisions, np.unique(colliding_rows, axis=0, return_index=True)[1])] = True
    return is_duplicate
