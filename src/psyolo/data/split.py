"""The format-independent representation of one dataset split."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from psyolo.data.image_io import IntensityRange, measure_intensity_range
from psyolo.errors import UserError
from psyolo.ops.ragged import expand_group_sizes
from psyolo.structures import Annotations

_IMAGE_FIELDS = ("paths", "image_sizes", "is_16_bit")
_BOX_FIELDS = ("boxes", "labels", "is_crowd", "is_occluded")
_FINGERPRINT_FIELDS = ("image_sizes", "boxes", "labels", "is_crowd", "ignored_regions", "offsets")

type ClassMapping = Mapping[str, str | None]  # class name -> new name; None or "" drops the class


def map_class_names(class_names: Sequence[str], mapping: ClassMapping) -> tuple[tuple[str, ...], np.ndarray]:
    """Apply `mapping` to `class_names`, in any letter case. Classes with the same new name are merged.

    Returns the new names, and each old label's new label or -1. That array [classes + 1] also maps -1 to -1.
    Keys that are not among `class_names` are skipped, so one mapping serves a dataset and a model.
    """
    new_names = {name.casefold(): new_name for name, new_name in mapping.items()}
    classes: dict[str, tuple[int, str]] = {}
    labels = [
        classes.setdefault(new_name.casefold(), (len(classes), new_name))[0] if new_name else -1
        for new_name in (new_names.get(name.casefold(), name) for name in class_names)
    ]
    return tuple(name for _, name in classes.values()), np.array([*labels, -1])


@dataclass(frozen=True, eq=False, repr=False)
class Split(Sequence[Annotations]):
    """The annotations of all images of a split. `split[i]` returns those of image i.

    They are stored in flat arrays, which forked loader workers share. With a Python object per image,
    reference counting would trigger copy-on-write in every worker.
    """

    paths: np.ndarray  # [images] str
    image_sizes: np.ndarray  # [images, 2]: width, height
    is_16_bit: np.ndarray  # [images] bool: more than 8 bits per channel
    offsets: np.ndarray  # [images + 1, 2]: each image's first row in `boxes` and in `ignored_regions`
    boxes: np.ndarray  # [boxes, 4] float32, xyxy in original pixels
    labels: np.ndarray  # [boxes] int64, indices into `class_names`
    is_crowd: np.ndarray  # [boxes] bool
    is_occluded: np.ndarray  # [boxes] bool
    ignored_regions: np.ndarray  # [regions, 4] float32, xyxy in original pixels
    class_names: tuple[str, ...]
    categories: Mapping[int, int]  # category id in detection files -> label, or -1 if not scored
    image_ids: np.ndarray | None = None  # [images], for COCO datasets
    warning_counts: Mapping[str, int] = field(default_factory=dict)  # what the reader dropped or assumed
    # [boxes, 5] float64: `Annotations.exact_boxes` and `.areas`. None if `boxes` implies both.
    exact_geometry: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.image_sizes)

    def __getitem__(self, index: int) -> Annotations:  # type: ignore[override]
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError to end iteration
        rows, region_rows = (slice(*bounds) for bounds in self.offsets[index : index + 2].T.tolist())
        regions, size = self.ignored_regions[region_rows], self.image_sizes[index].tolist()
        geometry = self.exact_geometry
        exact = () if geometry is None else (geometry[rows, :4], geometry[rows, 4])
        image_id = None if self.image_ids is None else self.image_ids[index]
        return Annotations(
            self.boxes[rows],
            self.labels[rows],
            self.is_crowd[rows],
            regions,
            size[0],
            size[1],
            image_id,
            *exact,
        )

    def get_image_path(self, index: int) -> Path:
        return Path(self.paths[index])

    def iterate_image_paths(self) -> Iterator[Path]:
        return map(Path, self.paths)

    def list_image_names(self) -> list[str]:
        """Return each image's path relative to the common directory of all images, with forward slashes."""
        common_prefix = os.path.commonpath([path.rpartition(os.sep)[0] for path in self.paths.tolist()])
        return [path[len(common_prefix) + 1 :].replace(os.sep, "/") for path in self.paths.tolist()]

    def find_images(self, names: Mapping[str, str]) -> list[int]:
        """Return the image index of each value of `names`: a file name, stem or path, in any letter case.

        A name without exactly one match raises a UserError that is prefixed with its key.
        """
        indices_by_name: dict[str, list[int]] = {}
        for index, path in enumerate(self.iterate_image_paths()):
            for name in {path.name, path.stem, f"{path.parent.name}/{path.name}"}:
                indices_by_name.setdefault(name.casefold(), []).append(index)
        indices = []
        for location, name in names.items():
            parts = name.replace("\\", "/").casefold().split("/")
            matches = indices_by_name.get("/".join(parts[-2:])) or indices_by_name.get(parts[-1], [])
            if len(matches) != 1:
                raise UserError(f"{location}: {len(matches) or 'no'} images of the split have that name.")
            indices += matches
        return indices

    def list_category_ids(self) -> list[int]:
        """Return the category id that each label has in detection files."""
        category_ids = {label: category_id for category_id, label in self.categories.items()}
        return [category_ids[label] for label in range(len(self.class_names))]

    def compute_image_indices(self) -> np.ndarray:
        """Return the image index [boxes] of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets[:, 0]))

    def format_summary(self) -> str:
        """Return one line with the counts of images, objects, crowds and warnings."""
        empty_count = len(self) - len(np.unique(self.compute_image_indices()[~self.is_crowd]))
        counts = {"images without objects": empty_count, "crowds": self.is_crowd.sum(), **self.warning_counts}
        details = (f"{description}: {count}" for description, count in counts.items() if count)
        return "; ".join([f"{len(self):,} images, {np.count_nonzero(~self.is_crowd):,} objects", *details])

    def compute_fingerprint(self) -> str:
        """Hash the images' file names, sizes and annotations. Moving the dataset does not change the hash."""
        digest = hashlib.sha256(repr([path.name for path in self.iterate_image_paths()]).encode())
        for name in _FINGERPRINT_FIELDS:
            digest.update(getattr(self, name).tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def content_fingerprint(self) -> str:
        """A hash of the bytes of every image file, and of the class names."""
        with ThreadPoolExecutor(4) as pool:
            checksums = list(pool.map(lambda path: zlib.crc32(path.read_bytes()), self.iterate_image_paths()))
        return hashlib.sha256(repr((checksums, self.class_names)).encode()).hexdigest()[:16]

    def measure_intensity_range(self, bands: Sequence[int] | None = None) -> IntensityRange | None:
        """Return the intensity range of the 16-bit images, or None if there are none."""
        return measure_intensity_range([Path(path) for path in self.paths[self.is_16_bit]], bands)

    def compute_box_scales(self, image_size: int) -> np.ndarray:
        """Return the factor [boxes] that resizes each box's image to a longest side of `image_size`."""
        return (image_size / self.image_sizes.max(1))[self.compute_image_indices()]

    def compute_object_sizes(self, image_size: int) -> np.ndarray:
        """Return sqrt(width × height) of each non-crowd box, in pixels after resizing to `image_size`."""
        sizes = self.boxes[:, 2:].astype(np.float64) - self.boxes[:, :2]
        return (np.sqrt(sizes.prod(1)) * self.compute_box_scales(image_size))[~self.is_crowd]

    def select_images(self, indices: np.ndarray) -> "Split":
        """Return a split with the images at `indices`, in that order."""
        counts = np.diff(self.offsets, axis=0)[indices]
        rows, region_rows = (
            starts.repeat(lengths) + expand_group_sizes(lengths)[1]
            for starts, lengths in zip(self.offsets[indices].T, counts.T, strict=True)
        )
        return replace(
            self,
            **{name: getattr(self, name)[indices] for name in _IMAGE_FIELDS},
            **self._select_box_fields(rows),
            ignored_regions=self.ignored_regions[region_rows],
            offsets=np.vstack([(0, 0), counts]).cumsum(0),
            image_ids=None if self.image_ids is None else self.image_ids[indices],
            warning_counts={},
        )

    def concatenate_split(self, other: "Split") -> "Split":
        """Return a split with the images of `other` appended. Both must have the same classes."""
        names = (*_IMAGE_FIELDS, *_BOX_FIELDS, "ignored_regions")
        arrays: Any = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        arrays["exact_geometry"] = np.vstack([self.get_exact_geometry(), other.get_exact_geometry()])
        offsets = np.vstack([self.offsets, self.offsets[-1] + other.offsets[1:]])
        return replace(self, **arrays, offsets=offsets, image_ids=None, warning_counts={})

    def get_exact_geometry(self) -> np.ndarray:
        """Return `exact_geometry`, or else its equivalent from `boxes`, with NaN areas."""
        if self.exact_geometry is None:
            return np.column_stack([self.boxes, np.full(len(self.boxes), np.nan)])
        return self.exact_geometry

    def _select_box_fields(self, rows: np.ndarray) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in (*_BOX_FIELDS, "exact_geometry")}
        return {name: array[rows] for name, array in arrays.items() if array is not None}

    def map_classes(self, mapping: ClassMapping) -> "Split":
        """Return this split with its classes renamed, merged or dropped. See `map_class_names`."""
        class_names, label_map = map_class_names(self.class_names, mapping)
        keep_mask = label_map[self.labels] >= 0
        if self.is_crowd[keep_mask].all():
            raise UserError("The class mapping drops every object of the split. Keep at least one class.")
        box_offsets = np.append(0, keep_mask.cumsum())[self.offsets[:, 0]]
        return replace(
            self,
            **self._select_box_fields(keep_mask) | {"labels": label_map[self.labels[keep_mask]]},
            offsets=np.column_stack([box_offsets, self.offsets[:, 1]]),
            class_names=class_names,
            categories={category_id: int(label_map[label]) for category_id, label in self.categories.items()},
        )

    def remap_classes(self, train: "Split") -> "Split":
        """Return this split with the class list of `train`, matched by name.

        Each COCO file has its own category ids, and can omit the classes that it does not use.
        """
        train_labels = {name.casefold(): label for label, name in enumerate(train.class_names)}
        if unknown := [name for name in self.class_names if name.casefold() not in train_labels]:
            raise UserError(
                f"The split of {self.get_image_path(0)} has the class '{unknown[0]}', which is not in train. "
                "Use the same categories in both splits."
            )
        label_map = np.array([*(train_labels[name.casefold()] for name in self.class_names), -1])
        categories = {category_id: int(label_map[label]) for category_id, label in self.categories.items()}
        for category_id, label in train.categories.items():
            if label not in categories.values():
                categories[max(categories) + 1 if category_id in categories else category_id] = label
        labels = label_map[self.labels]
        return replace(self, labels=labels, class_names=train.class_names, categories=categories)
