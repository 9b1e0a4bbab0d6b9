from pathlib import Path

import pytest

from psyolo import UserError
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.holdout import select_val_images
from tests.support.dataset_writers import SPLITS, write_visdrone_dataset
from tests.support.factories import make_annotations, make_split


def select_val_names(names, labels=None):
    annotations = [make_annotations([[1, 2, 5, 6]], [label]) for label in labels or [0] * len(names)]
    val_mask, _ = select_val_images(
        make_split([Path("/images", name) for name in names], annotations, ["a", "b"])
    )
    return {name for name, is_val in zip(names, val_mask, strict=True) if is_val}


@pytest.mark.parametrize(
    ("pattern", "sequence_count", "val_sequence_count"),
    [
        ("{sequence:07}_{frame:05}_d_{index:07}.jpg", 10, 2),
        ("{parity}_100_{sequence}_0_{index:05}.jpg", 10, 2),
        ("flight{sequence}/{frame:04}.jpg", 10, 2),
        ("a{index:07x}-video{sequence}_frame{frame}.jpg", 10, 2),
        ("photo{sequence}_jpg.rf.{index:032x}.jpg", 10, 2),
        ("video{sequence}_{frame}.png", 3, 1),
        ("frame_{index}.jpg", 10, 2),  # one video, in blocks
    ],
)
def test_val_consists_of_whole_sequences(pattern, sequence_count, val_sequence_count):
    sequences = {
        pattern.format(sequence=index // 6, frame=index % 6, index=index, parity=index // 6 % 2): index // 6
        for index in range(6 * sequence_count)
    }
    val_names = select_val_names(list(sequences))
    assert len({sequences[name] for name in val_names}) == val_sequence_count
    assert len(val_names) == 6 * val_sequence_count


def test_sequence_with_all_objects_of_class_is_not_held_out():
    names = [f"{name}_{index}.jpg" for name in ("car", "person") for index in range(10)]
    val_names = select_val_names(names, [0] * 10 + [1] * 10)
    assert len(val_names) == 4


def test_one_of_two_conditions_is_not_held_out():
    names = [f"{condition}_{index:03}.jpg" for condition in ("day", "night") for index in range(50)]
    assert len(select_val_names(names)) == 20


def test_single_image_is_rejected():
    with pytest.raises(UserError, match="too few images"):
        select_val_names(["a.jpg"])


def test_every_reader_instance_holds_out_same_images(tmp_path):
    write_visdrone_dataset(tmp_path, {"train": SPLITS["train"] + SPLITS["val"], "test-dev": SPLITS["val"]})
    train, val = (dataset := open_dataset(tmp_path)).read_training_splits()
    assert open_dataset(tmp_path).read_split("val").list_image_names() == dataset.generated_val_names
    assert sorted([*train.paths, *val.paths]) == dataset.read_split("train").paths.tolist()
    assert open_dataset(write_visdrone_dataset(tmp_path)).generated_val_names is None
