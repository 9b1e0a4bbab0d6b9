"""The layouts with one annotation file per split: which file is which split, and where its images are."""

import logging
import os
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from psyolo.data.formats.base import DatasetReader, find_child_path, list_child_paths, normalize_split_name
from psyolo.data.formats.label_directories import IMAGE_DIRECTORIES
from psyolo.data.formats.shapes import ImageLabels
from psyolo.data.split import Split
from psyolo.errors import UserError

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 1_000_000_000
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(train(?:ing|val)?|val(?:id|idation)?|test(?:ing|-dev)?|default)(?![a-z])"
)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to the name of an uploaded file


class AnnotationFileReader(DatasetReader):
    """`split_sources` maps each split to its candidate annotation files. Reading requires exactly one."""

    _file_without_split: Path | None = None  # the argument of `from_file`, if other files are the splits

    @staticmethod
    @abstractmethod
    def is_annotation_file(path: Path) -> bool:
        """Return whether the suffix and the start of the file at `path` are in this format."""

    @staticmethod
    def confirm_annotation_file(path: Path) -> bool:
        """Apply a slower test to a file that has no split name, or that shares its split with others."""
        return True

    @classmethod
    def discover(cls, root: Path) -> Self | None:
        candidates = defaultdict(list)
        subdirectories = [path for name, path in list_child_paths(root).items() if _SPLIT_NAME.search(name)]
        for parent in (root, *subdirectories):
            for directory in filter(None, (parent, find_child_path(parent, "annotations"))):
                for path in filter(cls.is_annotation_file, list_child_paths(directory).values()):
                    candidates[_infer_split_name(path, root) or ""].append(path)
        unnamed_paths = candidates.pop("", [])
        # Some datasets store other JSON files, such as an index, next to their annotations.
        sources = {
            split: paths if len(paths) == 1 else list(filter(cls.confirm_annotation_file, paths)) or paths
            for split, paths in candidates.items()
        }
        if not sources and (paths := list(filter(cls.confirm_annotation_file, unnamed_paths))):
            sources = {"default": paths}
        return cls(root, sources) if sources else None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the dataset that the annotation file `path` belongs to, with it as the default split."""
        root = _get_base_directory(path)
        dataset = cls.discover(root)
        # A directory with a word such as "test" in its name is either one split or an entire dataset.
        if _SPLIT_NAME.search(root.name.lower()) and not (dataset and len(dataset.split_sources) > 1):
            dataset = cls.discover(root := root.parent)
        # Pair train_small.json with val_small.json.
        sources = {
            split: [other for other in paths if _strip_split_name(other) == _strip_split_name(path)] or paths
            for split, paths in (dataset.split_sources if dataset else {}).items()
        }
        name = _infer_split_name(path, root)
        if name is None and ("train" not in sources or path in sources["train"]):
            return cls(root, {"default": [path]})
        dataset = cls(root, sources | {name or "val": [path]}, name or "val")
        dataset._file_without_split = None if name else path
        return dataset

    def read_training_splits(self) -> tuple[Split, Split]:
        if self._file_without_split:
            raise UserError(
                f"The path {self._file_without_split} contains neither train nor val, but other files of the "
                "dataset do. Pass their directory, or move this file and its images to another one."
            )
        return super().read_training_splits()

    def get_annotation_path(self, source: list[Path]) -> Path:
        """Return the only file of `source`, a value of `split_sources`."""
        if len(source) > 1:
            raise UserError(f"{source[0]} and {source[1]} annotate the same split. Pass one as `data`.")
        return source[0]

    def find_image_paths(
        self, path: Path, names: Sequence[str], is_required: bool = True
    ) -> list[Path] | None:
        """Return the file of each of `names`, the images of the annotation file `path`.

        A name can be a path or URL on the labeling server, whose leading directories are then removed.
        If the first image is missing, this raises a UserError, or returns None unless `is_required`.
        """
        if not names:
            return []
        directories = self._list_image_directories(path)
        matches = (
            (tail, base)
            for tail in _list_path_tails(names[0])
            for base in directories
            if _is_file(base / tail)
        )
        tail, directory = next(matches, (None, self.root))
        if tail is None:
            if not is_required:
                return None
            raise UserError(
                f"Cannot find {names[0]}, the first image of {path}. Put the images next to that file, "
                "or in a directory named images or named after the split."
            )
        if tail == names[0]:
            return [directory / name for name in names]
        log.info(f"{path}: {names[0]} does not exist, using the images in {directory} instead")
        names_by_path: dict[Path, str] = {}
        for name in names:
            image_path = next(filter(_is_file, (directory / tail for tail in _list_path_tails(name))), None)
            if image_path is None:
                raise UserError(f"{path} lists the image {name}, which is not in {directory}.")
            if names_by_path.setdefault(image_path, name) != name:
                raise UserError(f"{path}: both {names_by_path[image_path]} and {name} refer to {image_path}.")
        return [*names_by_path]

    def index_by_image_path(
        self, path: Path, entries: list[tuple[str, ImageLabels]], require_images: bool
    ) -> dict[Path, Any]:
        """Return the labels of `entries`, (image name, labels) of the file `path`, sorted by image path."""
        labels: dict[str, ImageLabels] = {}
        for name, image_labels in entries:
            if labels.setdefault(name.replace("\\", "/"), image_labels) is not image_labels:
                raise UserError(f"{path} lists the image {name} twice. Remove one entry.")
        is_required = require_images or any(min(entry.declared_size) < 1 for entry in labels.values())
        paths = self.find_image_paths(path, list(labels), is_required) or [
            self.root / name for name in labels
        ]
        return dict(sorted(zip(paths, labels.values(), strict=True), key=lambda pair: str(pair[0])))

    def _list_image_directories(self, path: Path) -> list[Path]:
        base, split = _get_base_directory(path), _infer_split_name(path, self.root)
        parents = [base, *filter(None, map(list_child_paths(base).get, ("images", *IMAGE_DIRECTORIES)))]
        split_directories = [
            directory
            for parent in parents
            for name, child in list_child_paths(parent).items()
            if (match := _SPLIT_NAME.search(name)) and normalize_split_name(match[1]) in (split, "default")
            for directory in filter(None, (child, find_child_path(child, "images")))
        ]
        # The annotation file's name decides between train2014 and train2017.
        split_directories.sort(key=lambda directory: directory.name.lower() not in path.name.lower())
        # The split's directories come first, because another split can have an image of the same name.
        return [*split_directories, *parents, path.parent, self.root]


def _list_path_tails(name: str) -> list[str]:
    """Return `name`, and then its URL-decoded trailing components, from the most to the fewest."""
    parts = unquote(name.rpartition("?d=")[2].partition("?")[0]).replace("\\", "/").split("/")
    tails = ("/".join(parts[start:]) for start in range(max(len(parts) - 16, 0), len(parts)) if parts[start])
    return [name, *tails, name.rpartition("/")[2], _UPLOAD_PREFIX.sub("", parts[-1])]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (Path.is_file raises for a long name before Python 3.14)


def _get_base_directory(path: Path) -> Path:
    return path.parent.parent if path.parent.name.lower() == "annotations" else path.parent


def _infer_split_name(path: Path, root: Path) -> str | None:
    """Return the last split name in `path`, since the dataset's name precedes it. "default" ranks lowest."""
    names = _SPLIT_NAME.findall(str(path.relative_to(root)).lower())
    return normalize_split_name(max(reversed(names), key=lambda name: name != "default")) if names else None


def _strip_split_name(path: Path) -> str:
    return _SPLIT_NAME.sub("", path.name.lower())
