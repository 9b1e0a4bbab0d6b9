import json
import shutil

import pytest

from psyolo.data.formats.discovery import open_dataset
from tests.support.dataset_readers import get_read_error, read_annotated_images
from tests.support.dataset_writers import (
    ALPHABETICAL_IDS,
    SPLITS,
    make_coco_content,
    replace_in_file,
    write_coco_dataset,
    write_file,
    write_roboflow_coco_dataset,
)

VAL_FILE = "annotations/instances_val2017.json"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"category_id": 11}, "unknown class"),
        ({"image_id": 1}, "image_id is not among the images"),
        ({"bbox": [1, 2, 3]}, "expected image_id"),
        ({"bbox": None}, "expected image_id"),
        ({"bbox": [1, 2, -3, 4]}, "bbox must have"),
        ({"bbox": [1, float("nan"), 3, 4]}, "bbox must have"),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_invalid_annotation_is_reported_with_line_and_id(fields, message, indent, tmp_path):
    content = make_coco_content(SPLITS["val"])
    content["annotations"][4] |= fields | {"id": 555}
    text = json.dumps(content, indent=indent)
    path = write_file(write_coco_dataset(tmp_path) / VAL_FILE, text)
    line_number = text[: text.rindex("{", 0, text.index('"id": 555'))].count("\n") + 1
    assert f"{path}, line {line_number}, annotation 5 (id 555): {message}" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"info": {},', '"info": {}', "line 3: not valid JSON"),
        ('"width": 200', '"width": 400', "a size of 400x150"),
        ('"id": 14', '"id": 7', "line 10, image 2: duplicate id or file_name"),
        ('"name": "bus"', '"name": "boat"', "class 'boat', which is not in train"),
        ('"name": "bus"', '"name": null', "expected an id and a name in each category"),
        ('"categories"', '"classes"', "no list of categories"),
        ("val_1.jpg", "val_9.jpg", "There is no image at"),
    ],
)
def test_invalid_file_is_reported_with_path(old, new, message, tmp_path):
    path = replace_in_file(
        write_roboflow_coco_dataset(tmp_path) / "valid" / "_annotations.coco.json", old, new
    )
    error = get_read_error(tmp_path)
    assert str(path.parent) in error and message in error


def test_val_with_other_category_ids_is_matched_by_name(tmp_path):
    write_coco_dataset(tmp_path)
    write_coco_dataset(tmp_path, {"val": SPLITS["val"]}, ALPHABETICAL_IDS)
    assert read_annotated_images(tmp_path) == SPLITS
    assert read_annotated_images(tmp_path / VAL_FILE) == SPLITS


def test_file_is_paired_with_same_variant_of_other_split(tmp_path):
    for path in list(write_coco_dataset(tmp_path).glob("annotations/instances*.json")):
        content = json.loads(path.read_text())
        content["annotations"] = content["annotations"][:1]
        small_path = write_file(path.with_stem(f"{path.stem}_small"), json.dumps(content))
    assert [len(split.boxes) for split in open_dataset(small_path).read_training_splits()] == [1, 1]
    assert read_annotated_images(tmp_path / VAL_FILE) == SPLITS


def test_json_file_without_categories_is_skipped(tmp_path):
    for path in list(write_coco_dataset(tmp_path).glob("annotations/instances*.json")):
        write_file(path.with_stem(f"{path.stem}_index"), '{"frames": []}')
    assert read_annotated_images(tmp_path) == read_annotated_images(tmp_path / VAL_FILE) == SPLITS


def test_file_without_split_name_is_rejected_for_training(tmp_path):
    path = shutil.copy(write_coco_dataset(tmp_path) / VAL_FILE, tmp_path / "annotations" / "all.json")
    assert "neither train nor val" in get_read_error(path)
    assert read_annotated_images(tmp_path) == SPLITS
