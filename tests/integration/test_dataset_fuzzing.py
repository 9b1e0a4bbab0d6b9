"""For any file content, a reader returns a valid split or raises a UserError that names a file."""

import copy
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from psyolo import UserError
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.formats.json_location import find_entry_line
from psyolo.data.formats.visdrone import read_label_rows
from psyolo.data.image_io import read_image
from tests.support.dataset_writers import SPLITS, write_dataset, write_file
from tests.support.export_writers import EXPORTS

TOKENS = [
    *("0", "1", "9", "-1", ".5", "0,5", "1,000", "1e9", "1e999", "nan", "inf", ".."),
    *"٣²,;:=#\"'\\/[]{}<>&*!?-~",
    *(" ", "\t", "\n", "\r", "\0", "\x0b", "\x1c", "\x85", "\u2028", "\ufeff", "w h", "x" * 300),
    *("names", "train", "val: ", "path: ", "null", "&a ", "*a", "<object>", "</object>", "&#0;", "DontCare"),
]
insertions = st.lists(st.sampled_from(TOKENS), max_size=3).map(lambda tokens: "".join(tokens).encode())
# (token index, number of tokens to delete, bytes to insert)
token_edit = st.tuples(st.integers(0, 9999), st.integers(0, 3), insertions | st.binary(max_size=2))
json_values = st.recursive(
    st.sampled_from([None, True, 0, -1, 7, 0.5, 1e308, 10**400, np.nan, np.inf, "", "7", "\ud800", *TOKENS]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["id", "name"]), inner),
    max_leaves=4,
)


def apply_edits(content, edits):
    tokens = re.findall(rb"[\w.]+|\W", content)
    for index, deleted_count, insertion in edits:
        start = index % (len(tokens) + 1)
        tokens[start : start + deleted_count] = [insertion]
    return b"".join(tokens)


def assert_valid_or_rejected(root):
    try:
        splits = open_dataset(root).read_training_splits()
    except UserError as error:
        assert str(root) in str(error)
        return
    for split in splits:
        assert np.isfinite(split.boxes).all() and (split.boxes[:, 2:] > split.boxes[:, :2]).all()
        assert 0 <= split.labels.min() <= split.labels.max() < len(split.class_names)
        assert sum(len(image.boxes) for image in split) == len(split.boxes)
        assert len(set(split.list_category_ids())) == len(split.class_names)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("visdrone", "VisDrone2019-DET-val/annotations/val_0.txt"),
        ("yolo", "labels/val/val_0.txt"),
        ("yolo", "data.yaml"),
        ("yolo-lists", "drones.yml"),
        ("yolo-lists", "val.txt"),
        ("darknet", "obj.data"),
        ("coco", "annotations/instances_val2017.json"),
        ("voc", "Annotations/train_0.xml"),
        ("voc", "ImageSets/Main/val.txt"),
        ("voc-roboflow", "classes.txt"),
    ],
)
def test_edited_text_file_is_valid_or_rejected(layout, name, tmp_path):
    write_dataset(layout, tmp_path)
    content = (tmp_path / name).read_bytes()

    @given(st.lists(token_edit, min_size=1, max_size=3))
    def check_edits(edits):
        write_file(tmp_path / name, apply_edits(content, edits))
        assert_valid_or_rejected(tmp_path)

    check_edits()


@pytest.mark.parametrize("name", ["cvat", "label-studio", "fiftyone", "labelme", "dota"])
def test_edited_export_is_valid_or_rejected(name, tmp_path):
    content = (path := EXPORTS[name][0](tmp_path, SPLITS["train"])).read_bytes()

    @given(st.lists(token_edit, min_size=1, max_size=3))
    def check_edits(edits):
        write_file(path, apply_edits(content, edits))
        assert_valid_or_rejected(tmp_path)

    check_edits()


def test_visdrone_labels_with_inserted_text_are_valid_or_rejected_with_line(tmp_path):
    labels = "10,20,30,40,1,4,0,0\n5,5,50,60,0,0,0,0\n1,2,3,4,0,11,0,0\n7,8,9,10,1,10,1,2\n"

    @given(st.text('0123456789,;.-e \t\n\r\x0b\x1c\x85nan#"', max_size=60), st.integers(0, len(labels)))
    def check_insertion(text, offset):
        path = write_file(tmp_path / "labels.txt", labels[:offset] + text + labels[offset:])
        try:
            rows, _ = read_label_rows([path])
        except UserError as error:
            assert f"{path}, line" in str(error)
        else:
            assert rows.shape[1] == 8 and np.isfinite(rows).all() and rows[:, 2:4].min() >= 0

    check_insertion()


@pytest.mark.parametrize("key", ["images", "annotations", "categories"])
def test_coco_entry_with_arbitrary_value_is_valid_or_rejected(key, tmp_path):
    path = write_dataset("coco-roboflow", tmp_path) / "valid" / "_annotations.coco.json"
    original = json.loads(path.read_text())

    @given(st.integers(0, 2), st.sampled_from([None, *original[key][0]]), json_values)
    def check_value(index, field, value):
        content = copy.deepcopy(original)
        content[key][index] = value if field is None else content[key][index] | {field: value}
        write_file(path, json.dumps(content))
        assert_valid_or_rejected(tmp_path)

    check_value()


def test_find_entry_line_locates_entry_among_arbitrary_values(tmp_path):
    @given(json_values, st.lists(json_values, max_size=3), st.sampled_from([None, 0, 2, "\t"]))
    def check_line(value, previous_entries, indent):
        content = {"a": {"list": value}, "list": [*previous_entries, "TARGET", value], "z": value}
        path = write_file(tmp_path / "a.json", text := json.dumps(content, indent=indent))
        line_number = find_entry_line(path, ["missing", "a", "list"], len(previous_entries))
        assert "TARGET" in text.split("\n")[line_number - 1]

    check_line()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp"])
def test_image_with_corrupt_header_is_decoded_or_rejected(suffix, tmp_path):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = 6
    Image.radial_gradient("L").resize((12, 8)).convert("RGB").save(path, exif=exif)
    content = path.read_bytes()

    @given(st.dictionaries(st.integers(0, min(len(content), 200) - 1), st.integers(0, 255), max_size=3))
    def check_bytes(replacements):
        write_file(path, bytes(replacements.get(offset, byte) for offset, byte in enumerate(content)))
        try:
            image = read_image(path, (0, 1))
        except UserError as error:
            assert str(path) in str(error)
        else:
            assert image.dtype == np.uint8 and image.shape[2] == 3

    check_bytes()
