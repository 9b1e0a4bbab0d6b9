"""The seeded val split of a dataset that has none. Frames of one sequence stay on the same side."""

import hashlib
import re
from collections.abc import Iterator

import numpy as np

from psyolo.data.split import Split
from psyolo.errors import UserError

VAL_FRACTION = 0.2
_MAX_VAL_FRACTION = 0.4  # one of three sequences, but not one of two, which may be day and night
_MAX_CLASS_FRACTION = 0.75  # of the objects of any class, so that train keeps every class
_MIN_PREFIX_GROUPS = 5  # a prefix with fewer values is a condition, such as day or night, not a sequence
_MAX_PREFIX_FIELDS = 8
_BLOCK_COUNT = 10
# Label Studio's upload prefix, Roboflow's suffix on augmented copies, and the file suffix.
_EXPORT_AFFIXES = re.compile(r"(?<![^/])(?!\d{8})[0-9a-f]{8}-|(_[a-zA-Z]+)?\.rf\.\w+|\.[^./]+$")
_FRAME_NUMBER = re.compile(r"\d+[^\d/]*$")
_FIELD_SEPARATORS = re.compile(r"[\W_]+")


def select_val_images(split: Split) -> tuple[np.ndarray, str]:
    """Return a mask [images] of about VAL_FRACTION of `split`, and a phrase that names how it is grouped.

    The selection depends only on the image names and labels, so every command computes the same one.
    """
    image_indices, labels = split.compute_image_indices()[~split.is_crowd], split.labels[~split.is_crowd]
    names = [_EXPORT_AFFIXES.sub("", name) for name in split.list_image_names()]
    for description, keys in _iterate_groupings(names):
        if (val_mask := _select_groups(keys, image_indices, labels)) is not None:
            return val_mask, description
    # Every image has a class of its own, so only the total object count is constrained.
    if (val_mask := _select_groups(names, image_indices, np.zeros_like(labels))) is not None:
        return val_mask, "by image"
    raise UserError(
        f"The dataset of {split.get_image_path(0)} has no val split, and too few images with objects "
        f"({len(np.unique(image_indices))}) to hold one out. Label more images."
    )


def _iterate_groupings(names: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield a description and a group key per image, from the coarsest grouping to the finest."""
    sequences = [_FRAME_NUMBER.sub("", name) for name in names]
    fields = [_FIELD_SEPARATORS.split(sequence) for sequence in sequences]
    unique_names = sorted(set(names), key=lambda name: (_FRAME_NUMBER.sub("", name), len(name), name))
    for field_count in range(1, _MAX_PREFIX_FIELDS):
        prefixes = ["_".join(name_fields[:field_count]) for name_fields in fields]
        if _MIN_PREFIX_GROUPS <= len(set(prefixes)) < len(unique_names):
            yield "by sequence", prefixes
    if len(set(sequences)) < len(unique_names):
        yield "by sequence", sequences
    blocks = {name: str(index * _BLOCK_COUNT // len(unique_names)) for index, name in enumerate(unique_names)}
    yield "in blocks of consecutive file names", [blocks[name] for name in names]
    yield "by image", names


def _select_groups(keys: list[str], image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Return a mask [images] of whole groups, or None if none has a usable size and objects.

    `image_indices` and `labels` [objects] describe the objects. Groups are tried in the order of their hash.
    """
    digests = [hashlib.sha256(key.encode(errors="replace")).hexdigest() for key in keys]
    _, groups, group_sizes = np.unique(digests, return_inverse=True, return_counts=True)
    object_groups, target_count = groups[image_indices], max(VAL_FRACTION * len(keys), 1)
    offsets = np.bincount(object_groups, minlength=len(group_sizes)).cumsum()
    group_labels = np.split(labels[object_groups.argsort()], offsets[:-1])
    max_class_counts = _MAX_CLASS_FRACTION * np.bincount(labels)
    for max_count in (1.25 * target_count, max(_MAX_VAL_FRACTION * len(keys), 1)):
        selected, image_count, class_counts = [], 0, np.zeros(len(max_class_counts))
        for group, size in enumerate(group_sizes.tolist()):
            new_counts = class_counts + np.bincount(group_labels[group], minlength=len(class_counts))
            if (
                image_count + size <= max_count
                and new_counts.sum() > 0
                and (new_counts <= max_class_counts).all()
            ):
                selected.append(group)
                image_count, class_counts = image_count + size, new_counts
            if image_count >= target_count:
                break
        if image_count >= target_count / 2:
            return np.isin(groups, selected)
    return None
