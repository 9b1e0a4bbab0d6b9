"""The validation and filtering that all formats share."""

import io
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from tests.support.dataset_readers import convert_to_images, get_read_error, read_annotated_images
from tests.support.dataset_writers import (
    CLASSES,
    ONE_BASED_IDS,
    SPLITS,
    AnnotatedImage,
    make_splits_with_object,
    write_coco_dataset,
    write_dataset,
    write_file,
    write_visdrone_dataset,
    write_voc_dataset,
    write_yolo_dataset,
)

FORMATS = ["visdrone", "yolo", "coco", "voc"]


def make_splits_with_val_boxes(*boxes):
    objects = [("car", *box, False) for box in boxes]
    return SPLITS | {"val": [replace(SPLITS["val"][0], objects=objects)]}


def compute_mask_box(mask):
    rows, columns = np.nonzero(mask)
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


@pytest.mark.parametrize(
    "write",
    [
        write_visdrone_dataset,
        write_voc_dataset,
        partial(write_yolo_dataset, names=("DontCare", *CLASSES)),
        partial(write_coco_dataset, ids=ONE_BASED_IDS | {"DontCare": 0}),
    ],
)
def test_dont_care_is_ignored_region_and_not_class(write, tmp_path):
    splits = make_splits_with_object("DontCare", 5, 6, 70, 80, False)
    assert read_annotated_images(write(tmp_path, splits)) == splits
    assert sorted(read_split(tmp_path, "val").class_names) == sorted(CLASSES)


@pytest.mark.parametrize("layout", ["visdrone", "coco", "voc"])
def test_normalized_coordinates_in_pixel_format_are_rejected(layout, tmp_path):
    data = write_dataset(layout, tmp_path, make_splits_with_val_boxes((0.5, 0.5, 0.1, 0.2)))
    assert "the maximum box coordinate is 0.7, so the boxes appear normalized" in get_read_error(data)


def test_corner_coordinates_in_place_of_size_are_rejected(tmp_path):
    boxes = [(191 - shift, 141, 200 - shift, 150) for shift in range(12)]
    message = get_read_error(write_coco_dataset(tmp_path, make_splits_with_val_boxes(*boxes)))
    assert "12 of 12 boxes extend far outside their image" in message and "width and height" in message


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("split", SPLITS)
def test_split_without_objects_is_rejected(layout, split, tmp_path):
    splits = SPLITS | {split: [replace(image, objects=[]) for image in SPLITS[split]]}
    assert "contain no objects" in get_read_error(write_dataset(layout, tmp_path, splits))


@pytest.mark.parametrize(
    ("layout", "message"),
    [("visdrone", "no label files"), ("yolo", "has a label file"), ("voc", "contain no objects")],
)
def test_missing_label_files_are_counted_and_rejected_if_all_missing(layout, message, tmp_path):
    first_path, *other_paths = sorted(write_dataset(layout, tmp_path).rglob("val_?.[tx]*"))
    first_path.unlink()
    summary = read_split(tmp_path, "val").format_summary()
    assert "images without objects: 2; images without a label file, treated as empty: 1" in summary
    for path in other_paths:
        path.unlink()
    assert message in get_read_error(tmp_path)


@pytest.mark.parametrize(("layout", "name"), [("yolo-lists", "val.txt"), ("voc", "ImageSets/Main/val.txt")])
def test_missing_listed_image_is_reported_with_line(layout, name, tmp_path):
    data = write_dataset(layout, tmp_path)
    next(tmp_path.rglob("val_1.jpg")).unlink()
    assert f"{tmp_path / name}, line 2: " in get_read_error(data)


@pytest.mark.parametrize("layout", FORMATS)
def test_label_edit_with_equal_size_and_mtime_changes_split_and_fingerprint(layout, tmp_path):
    original = read_split(
        write_dataset(layout, tmp_path, make_splits_with_val_boxes((10, 10, 20, 20))), "val"
    )
    stats = {path: path.stat() for path in tmp_path.rglob("*")}
    write_dataset(layout, tmp_path, splits := make_splits_with_val_boxes((30, 10, 20, 20)))
    for path, stat in stats.items():
        assert path.stat().st_size == stat.st_size
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    edited = read_split(tmp_path, "val")
    assert convert_to_images(edited) == splits["val"]
    assert edited.compute_fingerprint() != original.compute_fingerprint()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("layout", FORMATS)
def test_boxes_align_with_pixels_for_exif_orientation(layout, orientation, tmp_path):
    stored, exif, buffer = Image.new("L", (64, 40)), Image.Exif(), io.BytesIO()
    stored.paste(255, (8, 8, 24, 16))
    exif[274] = orientation
    stored.save(buffer, "JPEG", exif=exif)
    displayed = ImageOps.exif_transpose(Image.open(buffer))
    # Only a declared image size reveals that the labeling tool ignored a 90-degree rotation.
    is_detectable = orientation > 4 and layout in ("coco", "voc")
    for labeled in [displayed, stored] if is_detectable else [displayed]:
        left, top, right, bottom = compute_mask_box(np.asarray(labeled) > 128)
        image = AnnotatedImage("a", *labeled.size, [("car", left, top, right - left, bottom - top, False)])
        write_dataset(layout, tmp_path, {"val": [image]})
        write_file(next(tmp_path.rglob("a.jpg")), buffer.getvalue())
        split = read_split(tmp_path, "val")
        assert split.boxes.tolist() == [compute_mask_box(ImageCache(split, 64)[0][..., 0] > 128)]
