"""The same dataset in every layout, with the encodings and stray files that other tools produce."""

import json
import shutil
from dataclasses import replace

import pytest

from psyolo.data.formats.discovery import read_split
from tests.support.dataset_readers import convert_to_images, get_read_error, read_annotated_images
from tests.support.dataset_writers import (
    LAYOUTS,
    SPLITS,
    AnnotatedImage,
    make_coco_content,
    write_dataset,
    write_file,
    write_voc_dataset,
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_reads_written_annotations_and_category_ids(layout, tmp_path):
    data = write_dataset(layout, tmp_path)
    assert read_annotated_images(data) == SPLITS
    val = read_split(data, "val")
    assert dict(zip(val.class_names, val.list_category_ids(), strict=True)) == LAYOUTS[layout][1]


@pytest.mark.parametrize(
    "layout", ["visdrone", "yolo-lists", "darknet", "coco-roboflow", "voc", "voc-roboflow"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_line_endings_and_backslashes_are_read(layout, encoding, tmp_path):
    data = write_dataset(layout, tmp_path)
    for path in tmp_path.rglob("*.*"):
        if path.suffix != ".jpg":
            text = path.read_text() if path.suffix == ".xml" else path.read_text().replace("/", "\\")
            path.write_text(text + "\n\n", encoding, newline="\r\n")
    assert read_annotated_images(data) == SPLITS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_macos_metadata_is_skipped_and_non_ascii_paths_are_read(layout, tmp_path):
    splits = {
        name: [replace(image, stem=f"{image.stem} é 图.v2") for image in images]
        for name, images in SPLITS.items()
    }
    root = tmp_path / "données [1] 无人机"
    data = write_dataset(layout, root, splits)
    for path in [root, *root.rglob("*")]:
        write_file(
            path / ".DS_Store" if path.is_dir() else path.with_name(f"._{path.name}"), b"\0\5\26\7\xff"
        )
    shutil.copytree(root, tmp_path / "copy").rename(root / "__MACOSX")
    assert read_annotated_images(data) == splits


@pytest.mark.parametrize("layout", ["visdrone", "yolo", "voc"])
def test_uppercase_suffixes_are_read(layout, tmp_path):
    for path in list(write_dataset(layout, tmp_path).rglob("*.*")):
        path.rename(path.with_suffix(path.suffix.upper()))
    assert read_annotated_images(tmp_path) == SPLITS


def test_parent_directory_is_accepted_unless_it_contains_two_datasets(tmp_path):
    write_dataset("voc", tmp_path / "VOC2012")
    assert read_annotated_images(tmp_path) == SPLITS
    write_dataset("yolo", tmp_path / "other")
    assert "several datasets: VOC2012, other" in get_read_error(tmp_path)


def test_empty_directory_is_rejected(tmp_path):
    assert f"{tmp_path} contains no dataset" in get_read_error(tmp_path)


def test_hit_uav_json_and_xml_give_equal_splits(tmp_path):
    ids = {"Person": 0, "Car": 1, "Bicycle": 2, "OtherVehicle": 3, "DontCare": 4}
    objects = [("Car", 1, 2, 30, 40, False), ("Person", 9, 9, 5, 7, False), ("DontCare", 4, 4, 9, 9, False)]
    splits = {name: [AnnotatedImage(name, 64, 51, objects)] for name in SPLITS}
    write_voc_dataset(tmp_path / "normal_xml", splits, "The pegasus Database")
    for name, [image] in splits.items():
        image.save(tmp_path / "normal_json" / name)
        text = json.dumps(make_coco_content([image], ids))
        text = text.replace('"annotations"', '"annotation"').replace("file_name", "filename")
        write_file(tmp_path / "normal_json" / "annotations" / f"{name}.json", text)
    for data in (tmp_path / "normal_xml", tmp_path / "normal_json", tmp_path):
        val = read_split(data, "val")
        assert convert_to_images(val) == splits["val"]
        assert (val.class_names, val.list_category_ids()) == (tuple(ids)[:4], [0, 1, 2, 3])
