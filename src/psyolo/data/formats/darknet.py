"""YOLO text labels without a description file, as Darknet, Label Studio, FiftyOne and labelImg write them."""

from pathlib import Path
from typing import Any, Self

from psyolo.data.formats.base import find_child_path, list_child_paths, normalize_split_name
from psyolo.data.formats.delimited_text import read_list_file
from psyolo.data.formats.label_directories import SPLIT_NAMES
from psyolo.data.formats.raw_annotations import check_class_names
from psyolo.data.formats.yolo import YoloReader, find_label_directory
from psyolo.data.split import Split
from psyolo.errors import UserError

_CLASS_LIST_SUFFIXES = ("classes.txt", ".names", "_darknet.labels")


class DarknetReader(YoloReader):
    """`root` is the dataset's directory. `split_sources` maps each split to its images or its list file."""

    @classmethod
    def discover(cls, root: Path) -> Self | None:
        image_root = find_child_path(root, "images")
        # A list file such as train.txt sorts after the directory train, and so takes precedence.
        paths = (list_child_paths(image_root) if image_root else {}) | list_child_paths(root)
        sources = {
            split: find_child_path(path, "images", "data") or path
            for name, path in paths.items()
            if (split := normalize_split_name(name.removesuffix(".txt"))) in SPLIT_NAMES
        }
        sources = sources or {"default": find_child_path(root, "images", "data") or root}
        has_class_list = any(_find_class_list(source, root) for source in sources.values())
        return cls(root, sources, [root]) if has_class_list else None

    def read_class_names(self, source: Any) -> list[str]:
        path = _find_class_list(source, self.root)
        if not path or not (names := [name for _, name in read_list_file(path)]):
            raise UserError(f"{path or source} has no class names. Expected a classes.txt with one per line.")
        check_class_names(names, path)
        return names

    def read_split_with_train_classes(self, name: str, *, require_images: bool = True) -> Split:
        split = self.read_split(name)  # each split can have its own class list
        return split.remap_classes(self.read_split("train")) if "train" in self.split_sources else split


def _find_class_list(source: Path, root: Path) -> Path | None:
    """Return the file of class names that is nearest to `source`, an image directory or a list file."""
    label_directory = find_label_directory(source)
    for directory in (label_directory, source, label_directory.parent, source.parent, root):
        paths = list_child_paths(directory) if directory.is_relative_to(root) else {}
        if path := next((path for name, path in paths.items() if name.endswith(_CLASS_LIST_SUFFIXES)), None):
            return path
    return None
