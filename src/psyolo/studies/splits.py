"""The splits that a study trains on and scores, including the paper's complex-test."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from psyolo.data.detection_files import read_detections
from psyolo.data.download import SPLIT_COUNTS
from psyolo.data.fingerprint import fingerprint_splits
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.split import Split
from psyolo.errors import UserError, format_suggestion
from psyolo.structures import Detections
from psyolo.utils.file_io import read_text
from psyolo.utils.text import format_count

logger = logging.getLogger(__name__)

TEST_DEV, COMPLEX_TEST = "test-dev", "complex-test"
_COMPLEX_TEST_IMAGE_COUNT = 100


class StudySplits:
    """The train split of the dataset at `data`, its val split, and the splits in `split_names`.

    `image_list` is a file that names the images of complex-test; without it the hardest images are used.

    Attributes:
        splits: The splits to score, by name. test-dev is absent if the dataset lacks it.
        notes: For some split names, a remark to print below each table that uses the split.
        has_substitute: Whether complex-test consists of the hardest images instead of a given list.
    """

    def __init__(self, data: str | Path, split_names: Collection[str], image_list: str | Path | None) -> None:
        self.path = Path(data).expanduser().absolute()
        self.dataset = open_dataset(data)
        self.train, val = self.dataset.read_training_splits()
        logger.info(f"train: {self.train.format_summary()}\nval: {val.format_summary()}")
        self.fingerprints = fingerprint_splits((self.train, val))
        self.splits: dict[str, Split] = {"val": val}
        self.notes: dict[str, str] = {}
        self.has_substitute = COMPLEX_TEST in split_names and image_list is None
        for name in sorted({*split_names} - {"val", TEST_DEV, COMPLEX_TEST}):
            self.splits[name] = self._read_split(name)
        if TEST_DEV in split_names or COMPLEX_TEST in split_names:
            self._add_test_dev()
        if COMPLEX_TEST in split_names:
            self._add_complex_test(image_list)

    def describe_size_differences(self, split_names: Collection[str]) -> list[str]:
        """Return a phrase for each named split whose image count differs from that of full VisDrone."""
        splits = {"train": self.train} | self.splits
        counts = {name: len(splits[name]) for name in split_names if name in SPLIT_COUNTS and name in splits}
        return [
            f"{count:,} {'of' if count < full_count else 'instead of'} {full_count:,} {name} images"
            for name, count in counts.items()
            if count != (full_count := SPLIT_COUNTS[name][0])
        ]

    def read_detection_files(
        self, paths: Mapping[str, Path], split_names: Collection[str]
    ) -> dict[str, list[Detections]]:
        """Return the detections of each of `split_names` that `paths`, a file per split name, covers.

        The detections of complex-test are gathered from those of the other splits unless it has a file.
        """
        if unknown := [name for name in paths if name not in self.splits]:
            suggestion = format_suggestion(unknown[0], self.splits)
            raise UserError(f"`detections` names the unknown split '{unknown[0]}'. {suggestion}")
        detections = {name: read_detections(path, self.splits[name]) for name, path in paths.items()}
        if COMPLEX_TEST in split_names and COMPLEX_TEST not in detections:
            by_image: dict[str, Detections] = {}
            for name in detections:
                by_image.update(zip(self.splits[name].paths, detections[name], strict=True))
            if missing := [image for image in self.splits[COMPLEX_TEST].paths if image not in by_image]:
                raise UserError(
                    f"{COMPLEX_TEST} contains {missing[0]}, from a split that `detections` does not cover. "
                    f"Pass files for both ROW:val and ROW:{TEST_DEV}, or one for ROW:{COMPLEX_TEST}."
                )
            detections[COMPLEX_TEST] = [by_image[image] for image in self.splits[COMPLEX_TEST].paths]
        return {name: detections[name] for name in detections if name in split_names}

    def _read_split(self, name: str) -> Split:
        split = self.dataset.read_split(name).remap_classes(self.train)
        logger.info(f"{name}: {split.format_summary()}")
        return split

    def _add_test_dev(self) -> None:
        # Conversions of VisDrone to other formats name this split "test".
        if name := next((name for name in (TEST_DEV, "test") if name in self.dataset.split_sources), None):
            self.splits[TEST_DEV] = self._read_split(name)
        else:
            self.notes[TEST_DEV] = "The data has no test-dev split, so its columns are empty."

    def _add_complex_test(self, image_list: str | Path | None) -> None:
        candidates, origin = self.splits["val"], "val alone, as the data has no test-dev"
        if TEST_DEV in self.splits:
            candidates, origin = candidates.concatenate_split(self.splits[TEST_DEV]), "val and test-dev"
        if image_list is None:
            indices = select_hardest_images(candidates)
            images = format_count(len(indices), "image")
            rule = f"a stand-in: the {images} with the most, smallest and most occluded objects"
        else:
            indices = read_image_list(candidates, Path(image_list))
            rule = f"the {format_count(len(indices), 'image')} listed in {Path(image_list).name}"
        self.splits[COMPLEX_TEST] = candidates.select_images(indices)
        self.notes[COMPLEX_TEST] = f"The paper does not list its complex-test. This is {rule}, from {origin}."


def select_hardest_images(split: Split, count: int = _COMPLEX_TEST_IMAGE_COUNT) -> np.ndarray:
    """Return the ascending indices of the `count` hardest images that have objects.

    Difficulty is the sum of three ranks: object count, negative mean log size, and occluded fraction.
    """
    image_indices = split.compute_image_indices()[~split.is_crowd]
    object_counts = np.bincount(image_indices, minlength=len(split))
    log_size, occluded_fraction = (
        np.bincount(image_indices, values, len(split)) / object_counts.clip(min=1)
        for values in (np.log(split.compute_object_sizes(1)), split.is_occluded[~split.is_crowd])
    )
    difficulty = rankdata([object_counts, -log_size.round(9), occluded_fraction], axis=1).sum(0)
    order = np.argsort(-difficulty, kind="stable")
    return np.sort(order[object_counts[order] > 0][:count])


def read_image_list(split: Split, path: Path) -> np.ndarray:
    """Return the ascending indices in `split` of the images that a text file names, one per line."""
    if not path.is_file():
        raise UserError(f"`complex_test` ({path}) is not a file.")
    lines = (line.strip(' \t",;') for line in read_text(path, 10_000_000).split("\n"))
    names = {f"{path}, line {line_number}": line for line_number, line in enumerate(lines, 1) if line}
    if not names:
        raise UserError(f"{path} lists no images.")
    return np.unique(split.find_images(names))
