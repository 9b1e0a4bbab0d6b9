"""The DatasetReader interface, and the path utilities that readers share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from psyolo.data.formats.raw_annotations import RawAnnotations
from psyolo.data.holdout import select_val_images
from psyolo.data.split import Split
from psyolo.errors import UserError, format_suggestion
from psyolo.utils.file_io import decode_text

log = logging.getLogger(__name__)

_SIGNATURE_BYTES = 65_536
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


class DatasetReader(ABC):
    """A dataset in one annotation format.

    To add a format, implement `discover` and `read_raw_annotations`, and list the class in
    `discovery.READERS`. LabelDirectoryReader, AnnotationFileReader and ShapeReader implement both for
    the common layouts. RawAnnotations validates and filters the boxes for every format.

    Attributes:
        root: the dataset's directory or description file.
        split_sources: each split's location by split name, as passed to `read_raw_annotations`.
        default_split: the split to evaluate if the user names none.
        train_source_name: the key of `split_sources` that training reads, or None.
        val_source_name: the key that validation reads. If None, val is held out from the train source.
    """

    format_name: ClassVar[str]  # the name shown in reports

    def __init__(self, root: Path, sources: Mapping[str, Any], default_split: str | None = None) -> None:
        self.root = root
        self.split_sources = dict(sources)
        # "default" is a dataset without splits, as CVAT names it.
        self.default_split = default_split or ("default" if sources.keys() == {"default"} else "val")
        self.train_source_name = next(
            (name for name in ("train", "trainval", "default") if name in sources), None
        )
        # Pascal VOC's convention is to train on trainval and to score on test.
        val_names = ("val", "test") if self.train_source_name == "trainval" else ("val",)
        self.val_source_name = next((name for name in val_names if name in sources), None)

    @classmethod
    @abstractmethod
    def discover(cls, root: Path) -> Self | None:
        """Return a reader if the directory `root` contains a dataset in this format."""

    @abstractmethod
    def read_raw_annotations(self, source: Any, require_images: bool) -> RawAnnotations:
        """Parse the split at `source`, a value of `split_sources`."""

    def read_split(self, name: str, *, require_images: bool = True) -> Split:
        """Read the split `name`. Without `require_images`, declared sizes can replace missing image files."""
        key = normalize_split_name(name)
        if key in ("train", "val") and key not in self.split_sources and self.train_source_name:
            if self.val_source_name is None:
                return self._hold_out_val(
                    self.read_split(self.train_source_name, require_images=require_images)
                )[key == "val"]
            key = self.train_source_name if key == "train" else self.val_source_name
            log.info(f"{self.root} has no {name} split, so {key} is used as {name}.")
        if key not in self.split_sources:
            suggestion = format_suggestion(name, self.split_sources)
            raise UserError(f"{self.root} has no split '{name}'. {suggestion}")
        return self.read_raw_annotations(self.split_sources[key], require_images).build_split()

    def read_split_with_train_classes(self, name: str, *, require_images: bool = True) -> Split:
        """Read the split `name` with the class list of train, which weights trained on this dataset have."""
        return self.read_split(name, require_images=require_images)

    def read_training_splits(self) -> tuple[Split, Split]:
        """Read train and val, both with the class list of train. A missing val split is held out."""
        if self.train_source_name is None:
            raise UserError(
                f"Training requires a train split, but {self.root} has only "
                f"{', '.join(self.split_sources)}. Name one split train."
            )
        if self.val_source_name is None:
            return self._generated_splits
        train = self.read_split("train")
        val = self.read_split("val").remap_classes(train)
        if overlap_count := len({*train.paths.tolist()}.intersection(val.paths.tolist())):
            warning = {"images also in train, which inflates the scores": overlap_count}
            val = replace(val, warning_counts={**val.warning_counts, **warning})
        return train, val

    @property
    def generated_val_names(self) -> list[str] | None:
        """The image names of the held-out val split, or None if the dataset has its own."""
        if self.val_source_name or not self.train_source_name:
            return None
        train, val = self._generated_splits
        return train.concatenate_split(val).list_image_names()[len(train) :]

    @cached_property
    def _generated_splits(self) -> tuple[Split, Split]:
        return self._hold_out_val(self.read_split(self.train_source_name or "train"))

    def _hold_out_val(self, split: Split) -> tuple[Split, Split]:
        val_mask, grouping = select_val_images(split)
        log.info(
            f"There is no val split: {val_mask.sum():,} of {len(split):,} images are held out, {grouping}."
        )
        train, val = (split.select_images(np.flatnonzero(mask)) for mask in (~val_mask, val_mask))
        return replace(train, warning_counts=split.warning_counts), val

    def list_source_paths(self) -> list[Path]:
        """Return `root` and the paths in `split_sources`, which no output may overwrite."""
        groups = (source if isinstance(source, list) else [source] for source in self.split_sources.values())
        return [self.root, *(path for group in groups for path in group if isinstance(path, Path))]


def normalize_split_name(name: str) -> str:
    """Return `name` in lowercase, with aliases such as "valid" replaced by train, val or test."""
    return _SPLIT_ALIASES.get(name.lower(), name.lower())


def list_child_paths(directory: Path) -> dict[str, Path]:
    """Return the non-hidden entries of `directory` by lowercase name; empty if it is not a directory."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return {path.name.lower(): path for path in paths if not path.name.startswith((".", "__MACOSX"))}


def read_file_start(path: Path, suffix: str) -> str:
    """Return the start of a text file, to identify its format; "" unless it has the lowercase `suffix`."""
    if path.suffix.lower() != suffix or not path.is_file():
        return ""
    with path.open("rb") as file:
        return decode_text(file.read(_SIGNATURE_BYTES), "replace").replace("\r", "\n")


def find_child_path(directory: Path, *names: str) -> Path | None:
    """Return the first of the lowercase `names` that exists in `directory`, ignoring letter case."""
    return next(filter(None, map(list_child_paths(directory).get, names)), None)
