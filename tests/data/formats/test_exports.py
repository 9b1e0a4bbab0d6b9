"""The exports of labeling tools, and the conversion of their shapes to boxes."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from psyolo.data.formats.discovery import open_dataset, read_split
from tests.support.dataset_readers import convert_to_images, get_read_error, read_annotated_images
from tests.support.dataset_writers import (
    SPLITS,
    AnnotatedImage,
    make_coco_content,
    replace_in_file,
    write_file,
    write_voc_dataset,
)
from tests.support.export_writers import EXPORTS

IMAGE = AnnotatedImage("a", 100, 50, [("car", 25, 25, 30, 10, False)])
UPRIGHT_BOX = [35, 15, 45, 45]  # the car of IMAGE after a rotation by 90 degrees


def read_single_image(root, file_name, content):
    IMAGE.save(root)
    write_file(root / file_name, content if isinstance(content, str) else json.dumps(content))
    return read_split(root, "default")


def assert_box_is_converted(split, expected_box, warning):
    np.testing.assert_allclose(split.boxes, [expected_box], atol=1e-4)
    assert [count for key, count in split.warning_counts.items() if warning in key] == [1]


@pytest.mark.parametrize("name", EXPORTS)
def test_one_export_per_split_is_read_with_windows_encoding(name, tmp_path):
    write_export, format_name = EXPORTS[name]
    for split, images in SPLITS.items():
        path = write_export(tmp_path / split.title(), images)
        path.write_text(path.read_text(), "utf-16", newline="\r\n")
    assert open_dataset(tmp_path).format_name == format_name
    assert read_annotated_images(tmp_path) == SPLITS


@pytest.mark.parametrize("name", EXPORTS)
def test_export_without_splits_is_read_whole_and_split_for_training(name, tmp_path):
    EXPORTS[name][0](tmp_path, SPLITS["train"])
    IMAGE.save(tmp_path / "runs" / "pictures")
    dataset = open_dataset(tmp_path)
    assert convert_to_images(dataset.read_split(dataset.default_split)) == SPLITS["train"]
    assert [len(split) for split in dataset.read_training_splits()] == [2, 1]


@pytest.mark.parametrize("name", ["cvat", "label-studio", "label-studio-coco", "fiftyone"])
def test_annotation_file_is_accepted_as_data(name, tmp_path):
    dataset = open_dataset(EXPORTS[name][0](tmp_path, SPLITS["train"]))
    assert convert_to_images(dataset.read_split(dataset.default_split)) == SPLITS["train"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cvat", 'xtl="', 'xtl="x', ", line 4: expected a label and the coordinates of a box"),
        ("label-studio", '"x":', '"left":', ", task 1: expected one image, and regions"),
        ("fiftyone", '"label": 0', '"label": -1', ", image "),
        ("labelme", '"points"', '"vertices"', ", shape 1: expected a label and a list"),
        ("dota", " pedestrian 0", "", ", line 3: expected x and y of four corners"),
    ],
)
def test_invalid_entry_is_reported_with_location(name, old, new, message, tmp_path):
    path = replace_in_file(EXPORTS[name][0](tmp_path, SPLITS["train"]), old, new)
    assert f"{path}{message}" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("shape", "expected_box", "warning"),
    [
        ('<box label="car" xtl="25" ytl="25" xbr="55" ybr="35" rotation="90"/>', UPRIGHT_BOX, "rotated"),
        ('<ellipse label="car" cx="40" cy="30" rx="15" ry="5" rotation="90"/>', UPRIGHT_BOX, "ellipses"),
        ('<polygon label="car" points="35,20;40,15;45,45"/>', UPRIGHT_BOX, "polygons"),
        ('<mask label="car" left="35" top="15" width="10" height="30"/>', UPRIGHT_BOX, "polygons"),
        (
            '<points label="a" points="1,2"/><box label="car" xtl="1" ytl="2" xbr="3" ybr="4"/>',
            [1, 2, 3, 4],
            "skipped",
        ),
    ],
)
def test_cvat_shape_becomes_enclosing_box(shape, expected_box, warning, tmp_path):
    content = f'<annotations><image name="a.jpg" width="100" height="50">{shape}</image></annotations>'
    assert_box_is_converted(read_single_image(tmp_path, "annotations.xml", content), expected_box, warning)


def test_cvat_project_subsets_become_splits(tmp_path):
    entries = ""
    for subset, left in (("Train", 1), ("Validation", 2)):
        IMAGE.save(tmp_path / "images" / subset)
        box = f'<box label="car" xtl="{left}" ytl="2" xbr="9" ybr="9"/>'
        entries += f'<image name="a.jpg" subset="{subset}">{box}</image>'
    write_file(tmp_path / "annotations.xml", f"<annotations>{entries}</annotations>")
    train, val = open_dataset(tmp_path).read_training_splits()
    assert [(split.get_image_path(0).parent.name, split.boxes[0, 0]) for split in (train, val)] == [
        ("Train", 1),
        ("Validation", 2),
    ]


def test_cvat_track_labels_frames_where_it_is_visible(tmp_path):
    boxes = ""
    for frame in range(3):
        AnnotatedImage(f"frame_{frame:06}", 100, 50, []).save(tmp_path / "images")
        boxes += f'<box frame="{frame}" outside="{frame // 2}" xtl="{frame}" ytl="2" xbr="9" ybr="9"/>'
    write_file(tmp_path / "annotations.xml", f'<annotations><track label="car">{boxes}</track></annotations>')
    assert [image.boxes[:, 0].tolist() for image in read_split(tmp_path, "default")] == [[0], [1], []]


def test_coco_rotation_attribute_rotates_box_about_center(tmp_path):
    content = make_coco_content([IMAGE], attributes={"rotation": 90.0})
    assert_box_is_converted(read_single_image(tmp_path, "result.json", content), UPRIGHT_BOX, "rotated")


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        ({"x": 45, "y": 30, "width": 30, "height": 20, "rotation": 90}, "rotated"),  # about its first corner
        ({"x": 40, "y": 60, "radiusX": 5, "radiusY": 30}, "ellipses"),
        ({"points": [[35, 40], [40, 30], [45, 90]]}, "polygons"),
    ],
)
def test_label_studio_shape_of_last_submitted_annotation_becomes_box(value, warning, tmp_path):
    result = [{"original_width": 100, "original_height": 50, "value": value | {"labels": ["car"]}}]
    annotations = [{"result": []}, {"result": result}, {"result": [], "was_cancelled": True}]
    tasks = [
        {"data": {"image": "s3://bucket/a.jpg"}, "annotations": annotations},
        {"data": {"image": "b.jpg"}},
    ]
    assert_box_is_converted(read_single_image(tmp_path, "project.json", tasks), UPRIGHT_BOX, warning)


def test_label_studio_task_repeated_in_json_min_keeps_last_annotation(tmp_path):
    region = {"original_width": 100, "original_height": 50, "width": 10, "height": 60, "labels": ["car"]}
    tasks = [{"id": 1, "image": "a.jpg", "label": [region | {"x": x, "y": 30}]} for x in (5, 35)]
    assert_box_is_converted(read_single_image(tmp_path, "project.json", tasks), UPRIGHT_BOX, "earlier")


def test_labelme_circle_becomes_box(tmp_path):
    content = {"shapes": [{"label": "car", "shape_type": "circle", "points": [[20, 20], [23, 16]]}]}
    assert_box_is_converted(read_single_image(tmp_path, "a.json", content), [15, 15, 25, 25], "ellipses")


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
def test_dota_row_has_class_name_with_space_and_difficult_flag(separator, tmp_path):
    rows = ["35 20 40 15 45 40 40 45 small_car 0", "1 1 9 1 9 9 1 9 small_car 1"]
    split = read_single_image(tmp_path, "a.txt", "\n".join(rows).replace(" ", separator).replace("_", " "))
    assert (split.class_names, split.boxes[0].tolist(), split.is_crowd.tolist()) == (
        ("small car",),
        UPRIGHT_BOX,
        [False, True],
    )


@pytest.mark.parametrize(
    ("shape", "warning"),
    [
        ("<bndbox><xmin>45</xmin><ymin>45</ymin><xmax>35</xmax><ymax>15</ymax></bndbox>", "swapped"),
        ("<polygon><x1>35</x1><y1>20</y1><x2>40</x2><y2>15</y2><x3>45</x3><y3>45</y3></polygon>", "polygons"),
        ("<polygon><pt><x>35</x><y>45</y></pt><pt><x>45</x><y>15</y></pt></polygon>", "polygons"),
        (
            f"<robndbox><cx>40</cx><cy>30</cy><w>30</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>",
            "rotated",
        ),
    ],
)
def test_voc_shape_becomes_enclosing_box(shape, warning, tmp_path):
    content = f"<annotation><object><name>car</name>{shape}</object></annotation>"
    assert_box_is_converted(read_single_image(tmp_path, "a.xml", content), UPRIGHT_BOX, warning)


def test_voc_trainval_and_test_serve_as_train_and_val(tmp_path, caplog):
    write_voc_dataset(tmp_path, {"trainval": SPLITS["train"], "test": SPLITS["val"]})
    assert read_annotated_images(tmp_path) == SPLITS
    assert "test is used as val" in caplog.text


@pytest.mark.parametrize("name", ["label-studio-yolo", "dota"])
def test_nested_images_match_flat_labels_unless_ambiguous(name, tmp_path):
    EXPORTS[name][0](tmp_path, images := SPLITS["train"])
    for index, image in enumerate(images):
        (tmp_path / "images" / image.name).unlink()
        image.save(tmp_path / "images" / f"flight{index}")
    assert convert_to_images(read_split(tmp_path, "default")) == images
    images[0].save(tmp_path / "images" / "flight1")
    assert "several images or label files are named train_0" in get_read_error(tmp_path)


def test_multi_page_tiff_and_unsupported_files_are_counted(tmp_path):
    EXPORTS["label-studio-yolo"][0](tmp_path, [IMAGE])
    page = Image.new("RGB", (8, 8))
    page.save(tmp_path / "images" / "b.tif", save_all=True, append_images=[page])
    write_file(tmp_path / "images" / "c.heic", b"")
    summary = read_split(tmp_path, "default").format_summary()
    assert "only the first page is read: 1" in summary and "unsupported suffix, skipped: 1" in summary
