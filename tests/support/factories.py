"""Builders of test data, and helpers that run the CLI in the test process."""

import numpy as np
import pytest

from psyolo.cli.main import main
from psyolo.data.formats.raw_annotations import RawAnnotations
from psyolo.data.image_io import ImageHeader
from psyolo.structures import Annotations, Detections

# Three batches per epoch and an update every second batch, so gradients accumulate across epochs.
MINIMAL_OVERRIDES = {
    "train.epochs": 3,
    "train.batch_size": 4,
    "train.nominal_batch_size": 8,
    "train.image_size": 96,
    "train.warmup_epochs": 0,
    "train.device": "cpu",
    "augment.close_mosaic": 2,
}
MINIMAL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in MINIMAL_OVERRIDES.items()]


def make_annotations(boxes, labels=None, crowd=None, regions=(), size=(400, 300)):
    """Return Annotations of xyxy `boxes` and ignored `regions`, for an image of `size` (width, height)."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels, np.int64)
    crowd = np.zeros(len(boxes), bool) if crowd is None else np.array(crowd, bool)
    return Annotations(boxes, labels, crowd, np.array(regions, np.float32).reshape(-1, 4), *size)


def make_split(paths, ground_truth, class_names):
    """Return a Split of one Annotations per path. The image files need not exist."""
    rows = [np.column_stack([image.boxes, image.labels, image.crowd, image.crowd]) for image in ground_truth]
    headers = [ImageHeader(image.width, image.height) for image in ground_truth]
    row_counts, categories = list(map(len, rows)), dict(enumerate(class_names, 1))
    return RawAnnotations(
        paths[0].parent, paths, headers, np.concatenate(rows), row_counts, categories
    ).build_split()


def make_detections(boxes, scores, labels=None):
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels, np.int64)
    return Detections(boxes, np.array(scores, np.float64), labels)


def make_random_boxes(rng, count, max_corner, min_size, max_size):
    """Return [count, 4] xyxy boxes whose top-left corners are uniform in [0, max_corner)."""
    corners = rng.uniform(0, max_corner, (count, 2))
    return np.hstack([corners, corners + rng.uniform(min_size, max_size, (count, 2))]).astype(np.float32)


def drop_replaced_flags(arguments):
    """Drop each of MINIMAL_FLAGS that `arguments` sets to another value, which the CLI would reject."""
    arguments = list(map(str, arguments))
    names = {argument.partition("=")[0] for argument in arguments if argument not in MINIMAL_FLAGS}
    replaced = {flag for flag in MINIMAL_FLAGS if flag.partition("=")[0] in names}
    return [argument for argument in arguments if argument not in replaced]


def run_cli(*arguments):
    """Run a command. MINIMAL_FLAGS among `arguments` act as defaults that other flags replace."""
    main(drop_replaced_flags(arguments))


def get_cli_error(*arguments):
    """Run a command that must fail, and return its error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert str(exit_info.value.code).startswith("Error: ")
    return exit_info.value.code
