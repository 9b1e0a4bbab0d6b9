"""The layouts with one label file per image: where the splits, the images and their label files are."""

import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Self

from psyolo.data.formats.base import find_child_path, list_child_paths, normalize_split_name
from psyolo.data.formats.delimited_text import read_list_file
from psyolo.data.formats.shapes import ImageLabels, LabeledImages, ShapeReader
from psyolo.data.image_io import IMAGE_SUFFIXES
from psyolo.errors import UserError
from psyolo.utils.file_io import index_unique_paths, list_files_recursive

IMAGE_DIRECTORIES, LABEL_DIRECTORIES = ("jpegimages", "images", "data"), ("annotations", "labels")
SPLIT_NAMES = ("train", "val", "test", "trainval", "default")
# Keys of `warning_counts`.
UNLABELED_IMAGES = "images without a label file, treated as empty"
UNUSED_LABELS = "label files without an image, skipped"
UNLABELED_DIRECTORIES = "images in subdirectories without any label file, skipped"
SKIPPED_FILES = "files among the images with an unsupported suffix, skipped"
_KNOWN_SUFFIXES = (
    *IMAGE_SUFFIXES,
    ".txt",
    ".xml",
    ".json",
    ".names",
    ".labels",
    ".cache",
    "thumbs.db",
    ".ini",
)


class LabelDirectoryReader(ShapeReader):
    """`split_sources` maps each split to its directory, or to its list file in ImageSets/Main."""

    label_suffix: ClassVar[str]
    label_directories: ClassVar[tuple[str, ...]] = LABEL_DIRECTORIES

    @staticmethod
    @abstractmethod
    def is_label_file(path: Path) -> bool:
        """Return whether the start of the file at `path` is in this format."""

    @staticmethod
    @abstractmethod
    def read_label_file(path: Path) -> ImageLabels:
        """Parse the label file of one image."""

    @classmethod
    def discover(cls, root: Path) -> Self | None:
        # Without list files, a split's directory is in the root, or in both images and annotations.
        paths = list_child_paths(cls._find_label_directory(root)) | list_child_paths(root)
        image_sets = find_child_path(root, "imagesets")
        if image_sets and (list_directory := find_child_path(image_sets, "main")):
            paths = list_child_paths(list_directory)
        sources = {
            split: path
            for name, path in paths.items()
            if (split := normalize_split_name(name.removesuffix(".txt"))) in SPLIT_NAMES
            and cls._has_label_files(path if path.is_dir() else root)
        }
        return cls(root, sources or {"default": root}) if sources or cls._has_label_files(root) else None

    def read_labeled_images(self, source: Path, require_images: bool) -> LabeledImages:
        directory = source if source.is_dir() else self.root
        image_directory = find_child_path(directory, *IMAGE_DIRECTORIES)
        if not image_directory and directory.parent.name.lower() in self.label_directories:
            # annotations/train corresponds to images/train.
            image_root = find_child_path(directory.parents[1], *IMAGE_DIRECTORIES)
            image_directory = image_root and find_child_path(image_root, directory.name.lower())
        image_directory, label_directory = image_directory or directory, self._find_label_directory(directory)
        image_paths = _index_files_recursive(image_directory, IMAGE_SUFFIXES)
        label_paths = _index_files_recursive(label_directory, {self.label_suffix})
        unlabeled = {
            path: (label_directory / stem).parent
            for stem, path in image_paths.items()
            if stem not in label_paths
        }
        unused = [path for stem, path in label_paths.items() if stem not in image_paths and stem != "classes"]
        matches = match_misplaced_labels(unlabeled, unused)
        warning_counts = {
            UNUSED_LABELS: len(unused) - len(matches),
            SKIPPED_FILES: count_skipped_files(image_directory),
        }
        lines = dict.fromkeys(image_paths, 0)
        if not source.is_dir():
            lines = {
                name if name in image_paths else _get_stem(name): line
                for line, name in read_list_file(source)
            }
            warning_counts = {}
        labels = {}
        for stem in sorted(lines, key=lambda stem: f"{stem}."):  # file name order, as in other formats
            if stem not in image_paths and (image_paths or require_images or stem not in label_paths):
                raise UserError(
                    f"{source}, line {lines[stem]}: {stem} has no image. Add it, or remove the line."
                )
            image_path = image_paths.get(stem, self.root / f"{stem}.jpg")
            label_path = label_paths.get(stem) or matches.get(image_path)
            labels[image_path] = self.read_label_file(label_path) if label_path else None
        if image_directory == source == self.root:
            labels = drop_unlabeled_directories(source, labels)
            warning_counts[UNLABELED_DIRECTORIES] = len(lines) - len(labels)
        return LabeledImages(
            source, labels, {UNLABELED_IMAGES: list(labels.values()).count(None), **warning_counts}
        )

    @classmethod
    def _find_label_directory(cls, directory: Path) -> Path:
        # LabelMe's files are often next to the images in their own directory.
        candidates = filter(
            None, map(list_child_paths(directory).get, cls.label_directories + IMAGE_DIRECTORIES)
        )
        return next(
            (path for path in candidates if any(_iterate_files(path, cls.label_suffix, 3))), directory
        )

    @classmethod
    def _has_label_files(cls, directory: Path) -> bool:
        return any(
            map(cls.is_label_file, _iterate_files(cls._find_label_directory(directory), cls.label_suffix, 1))
        )


def match_misplaced_labels(
    label_directories: Mapping[Path, Path], label_paths: Iterable[Path]
) -> dict[Path, Path]:
    """Return the label file of each image whose stem matches one in a directory above or below the expected.

    `label_directories` maps each unlabeled image to the directory where its label file was expected, and
    `label_paths` are the unused label files. Letter case is ignored. Several matches raise a UserError.
    """
    labels_by_stem = defaultdict(list)
    for path in sorted(label_paths):
        labels_by_stem[path.stem.casefold()].append(path)
    labels: dict[Path, Path] = {}
    images: dict[Path, Path] = {}
    for image, directory in label_directories.items():
        for label in labels_by_stem.get(image.stem.casefold(), ()):
            is_related = directory.is_relative_to(label.parent) or label.is_relative_to(directory)
            if is_related and (labels.setdefault(image, label), images.setdefault(label, image)) != (
                label,
                image,
            ):
                raise UserError(
                    f"{label} cannot be matched to {image}: several images or label files are named "
                    f"{image.stem}. Give the label files the same subdirectories as the images."
                )
    return labels


def count_skipped_files(image_directory: Path) -> int:
    """Count the visible files under `image_directory` that are neither supported images nor label files."""
    names = (name for _, _, names in os.walk(image_directory) for name in names)
    return sum(not name.startswith(".") and not name.lower().endswith(_KNOWN_SUFFIXES) for name in names)


def drop_unlabeled_directories[Labels](
    root: Path, labels: dict[Path, Labels | None]
) -> dict[Path, Labels | None]:
    """Return `labels`, keyed by image, without the subdirectories of `root` that have no labeled image.

    Where the images are directly in the dataset's directory, such a subdirectory is usually a run's output.
    """
    directories = {image: image.relative_to(root).parts[:-1][:1] for image in labels}
    labeled_directories = {(), *(directories[image] for image, label in labels.items() if label)}
    return {image: label for image, label in labels.items() if directories[image] in labeled_directories}


def _iterate_files(directory: Path, suffix: str, max_depth: int) -> Iterator[Path]:
    """Yield the visible files with the lowercase `suffix`, at most `max_depth` levels below `directory`."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        is_last_level = len(Path(parent).parts) - len(directory.parts) >= max_depth
        subdirectories[:] = (
            []
            if is_last_level
            else [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        )
        yield from (Path(parent, name) for name in names if name.lower().endswith(suffix) and name[0] != ".")


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] if Path(name).suffix.lower() in IMAGE_SUFFIXES else name


def _index_files_recursive(directory: Path, suffixes: set[str]) -> dict[str, Path]:
    """Return the files under `directory` by their relative path without the suffix."""
    paths, prefix_length = list_files_recursive(directory, suffixes), len(str(directory)) + 1
    stems = (str(path)[prefix_length:].rpartition(".")[0].replace("\\", "/") for path in paths)
    return index_unique_paths(zip(stems, paths, strict=True))
