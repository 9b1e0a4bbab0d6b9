"""Helpers that read a dataset back into the AnnotatedImage values that `dataset_writers` wrote."""

import pytest

from psyolo import UserError
from psyolo.data.formats.discovery import open_dataset
from tests.support.dataset_writers import AnnotatedImage


def convert_to_images(split):
    """Return the AnnotatedImage of each image of `split`. Ignored regions get the class DontCare."""
    images = []
    for path, annotations in zip(split.iterate_image_paths(), split, strict=True):
        names = [split.class_names[label] for label in annotations.labels]
        rows = list(zip(names, annotations.boxes.tolist(), annotations.crowd.tolist(), strict=True))
        rows += [("DontCare", box, False) for box in annotations.ignored_regions.tolist()]
        objects = [(name, x1, y1, x2 - x1, y2 - y1, is_crowd) for name, (x1, y1, x2, y2), is_crowd in rows]
        images.append(AnnotatedImage(path.stem, annotations.width, annotations.height, objects))
    return images


def read_annotated_images(data):
    """Return the train and val splits at `data`, in the form of `dataset_writers.SPLITS`."""
    train, val = open_dataset(data).read_training_splits()
    return {"train": convert_to_images(train), "val": convert_to_images(val)}


def get_read_error(data):
    """Read the training splits at `data`, which must fail, and return the error message."""
    with pytest.raises(UserError) as error:
        open_dataset(data).read_training_splits()
    return str(error.value)
