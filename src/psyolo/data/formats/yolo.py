"""YOLO text labels, described by a data.yaml or by Darknet's obj.data."""

import logging
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from psyolo.data.formats import label_directories
from psyolo.data.formats.base import DatasetReader, find_child_path, list_child_paths, normalize_split_name
from psyolo.data.formats.delimited_text import read_list_file
from psyolo.data.formats.raw_annotations import RawAnnotations, check_class_names
from psyolo.data.formats.yolo_rows import read_yolo_rows
from psyolo.data.image_io import IMAGE_SUFFIXES, read_header
from psyolo.errors import UserError
from psyolo.utils import file_io

log = logging.getLogger(__name__)

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
MAX_YAML_BYTES = 1_000_000


class YoloReader(DatasetReader):
    """`root` is the description file, and `split_sources` maps each split to its entry in that file."""

    format_name = "YOLO"

    def __init__(
        self,
        root: Path,
        sources: Mapping[str, Any],
        base_directories: list[Path],
        description: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(root, sources)
        self.base_directories, self.description = base_directories, description or {}
        self.is_roboflow = "roboflow" in self.description
        self._declared_paths: dict[Path, Path] = {}  # resolved path -> the path that the description declares

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the dataset that the data.yaml or obj.data at `path` describes."""
        description = _read_darknet_data(path) if path.suffix.lower() == ".data" else _read_yaml(path)
        non_null = {key: value for key, value in description.items() if value not in ("", "null", "~")}
        entries = {normalize_split_name(key): value for key, value in non_null.items()}
        sources: dict[str, Any] = {
            name: entries[name] for name in ("train", "val", "test") if name in entries
        }
        if not sources and "default" not in entries:
            raise UserError(f"{path} has no train, val or test entry.")
        _parse_class_names(description, path)
        # The `path` entry is often a directory on the author's machine, so the file's directory is tried too.
        base_directories = [path.parent / _parse_path(entries.get("path", ""), path), path.parent]
        return cls(path, sources or {"default": entries["default"]}, base_directories, description)

    @classmethod
    def discover(cls, root: Path) -> Self | None:
        paths = [path for name, path in list_child_paths(root).items() if name.endswith(DESCRIPTION_SUFFIXES)]
        standard_paths = [path for path in paths if path.stem.lower() in ("data", "dataset")]
        paths = standard_paths or list(filter(_is_description_file, paths))
        if len(paths) > 1:
            raise UserError(f"{root} contains {paths[0].name} and {paths[1].name}. Pass one as `data`.")
        # Roboflow's export of oriented boxes has a data.yaml, but labels in DOTA's format.
        train_paths = list_child_paths(root / "train")
        is_dota = "labeltxt" in train_paths and "labels" not in train_paths
        return cls.from_file(paths[0]) if paths and not is_dota else None

    def read_class_names(self, source: Any) -> list[str]:
        """Return the names that the label files of the split at `source` index."""
        return _parse_class_names(self.description, self.root)

    def read_raw_annotations(self, source: Any, require_images: bool) -> RawAnnotations:
        entries = source if isinstance(source, list) else [source]
        locations = list(dict.fromkeys(map(self._resolve_entry, entries)))
        listed_paths = [path for location in locations for path in self._list_images(location)]
        image_paths = sorted(set(listed_paths), key=lambda path: (path.parent.parts, path.name))
        duplicate_count, image_count = len(listed_paths) - len(image_paths), len(image_paths)
        directories = list(filter(Path.is_dir, locations))
        label_paths, orphan_count = _find_label_files(image_paths, directories)
        if image_paths and not any(label_paths):
            raise UserError(
                f"No image of {locations[0]} has a label file, either next to it or in a directory "
                "whose path has 'labels' in place of 'images'."
            )
        if locations == [self.root]:
            labels = label_directories.drop_unlabeled_directories(
                self.root, dict(zip(image_paths, label_paths, strict=True))
            )
            image_paths, label_paths = list(labels), list(labels.values())
        headers = list(map(read_header, image_paths))
        pairs = ((label, image) for label, image in zip(label_paths, image_paths, strict=True) if label)
        file_io.index_unique_paths(pairs)  # rejects two images that share a label file
        class_names = self.read_class_names(source)
        rows, row_counts, warning_counts = read_yolo_rows(
            label_paths, len(class_names), "kpt_shape" in self.description
        )
        image_sizes = np.array([header[:2] for header in headers]).reshape(-1, 2).repeat(row_counts, 0)
        # Rounding recovers the integer pixels that six-decimal normalized coordinates approximate.
        boxes = (rows[:, :4] * np.tile(image_sizes, 2)).round(2)
        return RawAnnotations(
            source_path=locations[0] if locations else self.root,
            image_paths=image_paths,
            headers=headers,
            rows=np.column_stack([boxes, rows[:, 4], np.zeros((len(rows), 2))]),
            row_counts=row_counts,
            categories=dict(enumerate(class_names, 1)),
            warning_counts={
                label_directories.UNLABELED_IMAGES: label_paths.count(None),
                **warning_counts,
                "duplicate image entries dropped": duplicate_count,
                label_directories.UNLABELED_DIRECTORIES: image_count - len(image_paths),
                label_directories.UNUSED_LABELS: orphan_count,
                label_directories.SKIPPED_FILES: sum(map(label_directories.count_skipped_files, directories)),
            },
        )

    def _resolve_entry(self, entry: Any) -> Path:
        """Return the existing directory, list file or image that a train, val or test entry refers to."""
        if isinstance(entry, Path):
            return entry
        name = _parse_path(entry, self.root)
        declared_path = _normalize_path(self.base_directories[0] / name)
        literal_paths = [base / name for base in self.base_directories]
        # Roboflow writes ../train/images for the directory train/images next to the description.
        roboflow_paths = [base / name[3:] for base in self.base_directories if name.startswith("../")]
        is_ambiguous = any(map(Path.exists, literal_paths)) and any(map(Path.exists, roboflow_paths))
        if is_ambiguous and not self.is_roboflow:
            raise UserError(
                f"{self.root}: '{entry}' is ambiguous. It is {declared_path}, or by Roboflow's convention "
                f"{_normalize_path(roboflow_paths[0])}. Remove the ../, or use an absolute path."
            )
        relocated_paths = self._list_relocated_paths(name, include_cvat=name.startswith("data/"))
        existing_paths = filter(Path.exists, [*roboflow_paths, *literal_paths, *relocated_paths])
        if (path := next(map(_normalize_path, existing_paths), None)) is None:
            uses_roboflow_path = roboflow_paths and self.is_roboflow
            missing = _normalize_path(roboflow_paths[0]) if uses_roboflow_path else declared_path
            raise UserError(f"{self.root} lists '{entry}', but {missing} does not exist. Correct the path.")
        # Two different entries must not resolve to one directory, or train could become val.
        if self._declared_paths.setdefault(path, declared_path) != declared_path:
            missing = declared_path if declared_path != path else self._declared_paths[path]
            raise UserError(f"{self.root} lists {missing}, which does not exist. Correct the path.")
        if path != declared_path and not roboflow_paths:
            log.info(f"{declared_path} does not exist, using {path} instead")
        return path

    def _list_relocated_paths(self, name: str, *, include_cvat: bool = True) -> list[Path]:
        """Rebase a path that contains the dataset directory's name (in CVAT, "data") onto that directory."""
        dataset_directory = self.base_directories[-1]
        directory_names = [dataset_directory.name, *["data"] * include_cvat]
        partitions = (f"/{name}".rpartition(f"/{directory}/") for directory in directory_names)
        return [dataset_directory / remainder for _, separator, remainder in partitions if separator]

    def _list_images(self, location: Path) -> list[Path]:
        if location.is_dir():
            return file_io.list_files_recursive(location, IMAGE_SUFFIXES)
        if location.suffix.lower() in IMAGE_SUFFIXES:
            return [location]
        image_paths = []
        for line_number, name in read_list_file(location):
            candidates = [directory / name for directory in (location.parent, *self.base_directories)]
            candidates += self._list_relocated_paths(name)
            if (path := next(filter(Path.is_file, candidates), None)) is None:
                raise UserError(f"{location}, line {line_number}: there is no image at {name}.")
            image_paths.append(_normalize_path(path))
        return image_paths


def _normalize_path(path: Path) -> Path:
    """Collapse ".." without resolving symbolic links: labels are next to a link, not next to its target."""
    return Path(os.path.normpath(path))


def _parse_path(entry: Any, description_path: Path) -> str:
    if not isinstance(entry, str) or "\0" in entry:
        raise UserError(f"{description_path}: path, train, val and test must be paths or lists of paths.")
    return os.path.expanduser(entry.replace("\\", "/"))  # noqa: PTH111  (callers match the text's prefix)


def find_label_directory(image_directory: Path) -> Path:
    """Return the directory with `labels` in place of `images`, or else `image_directory` itself."""
    for directory in (image_directory, *image_directory.parents):
        if directory.name.lower() == "images":
            label_root = find_child_path(directory.parent, "labels")
            # `annotations` can hold another format, next to images that have their own label files.
            if not label_root and not any(image_directory.glob("*.txt")):
                label_root = find_child_path(directory.parent, "annotations")
            return label_root / image_directory.relative_to(directory) if label_root else image_directory
    return image_directory


def _find_label_files(image_paths: list[Path], directories: list[Path]) -> tuple[list[Path | None], int]:
    """Return each image's label file, and the count of unused ones for the listed image `directories`."""
    get_label_directory = cache(find_label_directory)
    index_label_files = cache(
        lambda directory: file_io.index_files_by_stem(get_label_directory(directory), {".txt"})
    )
    label_paths = [index_label_files(path.parent).get(path.stem) for path in image_paths]
    unlabeled = {
        image: get_label_directory(image.parent)
        for image, label in zip(image_paths, label_paths, strict=True)
        if not label
    }
    label_roots = filter(Path.is_dir, map(get_label_directory, directories))
    unused = {
        path
        for root in label_roots
        for path in file_io.list_files_recursive(root, {".txt"})
        if path.stem != "classes"
    }
    unused.difference_update(label_paths)
    candidates = set(unused)
    # A list file names no directory. Its flat label files are those of a parent directory without the image.
    for parent in {parent for image in unlabeled for parent in image.parents[1:] if not directories}:
        if "images" in map(str.lower, parent.parts):
            stems = index_label_files(parent).keys() - {
                path.stem for path in parent.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES
            }
            candidates.update(index_label_files(parent)[stem] for stem in stems)
    matches = label_directories.match_misplaced_labels(unlabeled, candidates)
    label_paths = [label or matches.get(image) for image, label in zip(image_paths, label_paths, strict=True)]
    return label_paths, len(unused.difference(matches.values()))


def _is_description_file(path: Path) -> bool:
    """Return whether `path` has names and a split, unlike the YAML files of other programs."""
    is_small_file = path.is_file() and path.stat().st_size <= MAX_YAML_BYTES
    text = file_io.decode_text(path.read_bytes(), "replace") if is_small_file else ""
    keys = ("names", "(train|val|valid|test)")
    return all(re.search(rf"""\b{key}["']?\s*[:=]""", text, re.I) for key in keys)


def _read_darknet_data(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in read_list_file(path))
    description: dict[str, Any] = {key.strip().lower(): value.strip() for key, _, value in pairs}
    names_path = path.parent / description.get("names", "obj.names").rpartition("/")[2]
    if not names_path.is_file():
        raise UserError(f"{path} requires the class names in {names_path.name}, in the same directory.")
    return description | {"names": [name for _, name in read_list_file(names_path)]}


class _YamlLoader(yaml.BaseLoader):
    """Keeps every scalar a string, which preserves class names such as no and 007, and checks the keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        last_values = {key.value: value for key, value in node.value}
        for key, value in node.value:
            if (last := last_values[key.value]) is not value and not (
                isinstance(value.value, str) and value.value == last.value
            ):
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is repeated", problem_mark=last.start_mark
                )
        return mapping


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        description = yaml.load(file_io.read_text(path, MAX_YAML_BYTES).replace("\t", "  "), _YamlLoader)
    except yaml.YAMLError as error:
        mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", "a control character")
        location = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{location}: invalid YAML ({reason}).") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path} is invalid YAML. Write paths with / instead of a backslash.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for the YAML parser.") from None
    if not isinstance(description, dict):
        raise UserError(f"{path} must be a mapping with the keys names, train and val.")
    return {key.lower(): value for key, value in description.items()}


def _parse_class_names(description: dict[str, Any], path: Path) -> list[str]:
    names = description.get("names")
    if isinstance(names, dict):
        if names.keys() != set(map(str, range(len(names)))):
            raise UserError(f"{path}: the keys of names must be consecutive integers from 0.")
        names = [names[str(label)] for label in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{path} requires names: a list of class names, or a mapping from index to name.")
    if description.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: nc differs from the number of names ({len(names)}).")
    check_class_names(names, path)
    return names
