import pytest

from psyolo.data.formats.discovery import open_dataset, read_split
from tests.support.dataset_readers import convert_to_images, get_read_error
from tests.support.dataset_writers import CLASSES, SPLITS, write_file, write_yolo_dataset

NAMES_ENTRY = f"names: {list(CLASSES)}"


def write_described_dataset(root, split_entries, **options):
    write_file(write_yolo_dataset(root, **options) / "data.yaml", f"{split_entries}\n{NAMES_ENTRY}")
    return root


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 0.5 0.5 0.1", "expected a class"),
        ("1 0.5 0.5 0.1 0.1 0.9 1", "a row of 7 numbers is either a triangle or a box"),
        ("1 0.5 0.5 0.1 0.1 0.9 0.8", "a row of 7 numbers is either a triangle or a box"),
        ("car 0.5 0.5 0.1 0.1", "expected a class"),
        ("1 0.5 nan 0.1 0.1", "expected a class"),
        ("10 0.5 0.5 0.1 0.1", "unknown class 10"),
        ("-1 0.5 0.5 0.1 0.1", "unknown class -1"),
        ("1.5 0.5 0.5 0.1 0.1", "unknown class 1.5"),
        ("1 64 48 20 10", "the coordinates appear to be pixels"),
        ("1 10 10 50 10 50 40", "the coordinates appear to be pixels"),
        ("1 0.5 0.5 -0.1 0.1", "center and size must be normalized"),
        ("1 1.2 0.5 0.1 0.1", "center and size must be normalized"),
    ],
)
def test_invalid_row_is_reported_with_line(row, message, tmp_path):
    path = write_yolo_dataset(tmp_path) / "labels" / "val" / "val_1.txt"
    write_file(path, f"class x y w h\r\n\r\n{path.read_text()}{row}\n0 0.5 0.5 0.1 0.1\n")
    assert f"{path}, line 13: {message}" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: images/train\nval: [images/val\nnames: [a]", "line 3: invalid YAML"),
        ("train: images/train\nval: images/val", "requires names"),
        ("train: images/train\nval: images/val\nnames: {1: a, 2: b}", "consecutive integers from 0"),
        ("train: images/train\nval: images/val\nnames: [a, A]", "class name 'A'"),
        ("train: images/train\nval: images/val\nnames: [a]\nnc: 2", "nc differs"),
        ("train: missing\nval: images/val\nnames: [a]", "lists 'missing', but"),
        ("val: images/val\nnames: [a]", "requires a train split"),
        (
            "train: images/train\nnames:\n  0: a\n  1: b\n  1: c",
            "line 5: invalid YAML (the key 1 is repeated)",
        ),
        ("train: images/train\nnames: [vélo]".encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_invalid_description_is_reported_with_path(content, message, tmp_path):
    path = write_file(write_yolo_dataset(tmp_path) / "data.yaml", content)
    error = get_read_error(tmp_path)
    assert str(path) in error and message in error


def test_class_names_are_not_converted_to_yaml_types(tmp_path):
    names = ("no", "007", "null", "1.0", "on", "véhicule", "行人", "a b", "x", "y")
    write_file(write_yolo_dataset(tmp_path) / "data.yaml", f"val: images/val\nnames: [{', '.join(names)}]")
    assert read_split(tmp_path, "val").class_names == names


@pytest.mark.parametrize(
    "split_entries",
    [
        "train: images/train\nval: /mnt/other/data/images/train",
        "train: images/train\nval: /mnt/other/set/images/train",
        "train: [/mnt/other/set/images/train, images/train]\nval: images/val",
    ],
)
def test_missing_directory_does_not_resolve_to_that_of_another_entry(split_entries, tmp_path):
    assert "/mnt/other" in get_read_error(write_described_dataset(tmp_path / "set", split_entries))


def test_relocated_dataset_logs_substituted_paths(tmp_path, caplog):
    entries = "path: /content/missing\ntrain: images/train\nval: /content/set/images/val"
    data = write_described_dataset(tmp_path / "set", entries)
    for name, split in zip(("train", "val"), open_dataset(data).read_training_splits(), strict=True):
        assert split.get_image_path(0).parent == data / "images" / name
        assert f"does not exist, using {data / 'images' / name} instead" in caplog.text


def test_parent_path_that_exists_under_both_conventions_is_rejected(tmp_path):
    data = write_described_dataset(
        write_yolo_dataset(tmp_path) / "set", "train: ../images/train\nval: ../images/val"
    )
    assert "by Roboflow's convention" in get_read_error(data)


def test_polygons_and_val_images_in_train_are_counted(tmp_path):
    write_described_dataset(tmp_path, "train: images\nval: images/val", polygons=True)
    _, val = open_dataset(tmp_path).read_training_splits()
    assert "also in train, which inflates the scores: 3" in val.format_summary()
    assert "polygons converted to bounding boxes: 20" in val.format_summary()


@pytest.mark.parametrize(
    "extra_columns", ["0.873", "0.9 parked car", "0 1", "0.87 12", "0.5 0.5 2", "0 0 1 0"]
)
def test_extra_columns_are_ignored_and_counted(extra_columns, tmp_path):
    for path in write_yolo_dataset(tmp_path).glob("labels/val/*"):
        write_file(path, path.read_text().replace("\n", f" {extra_columns}\n"))
    val = read_split(tmp_path, "val")
    assert convert_to_images(val) == SPLITS["val"]
    assert val.warning_counts == {"boxes with extra columns, which are ignored": 20}


def test_single_row_with_two_flags_is_box(tmp_path):
    write_file(write_yolo_dataset(tmp_path) / "labels/val/val_2.txt", "0 0.5 0.5 0.05 0.05 0 1")
    assert read_split(tmp_path, "val")[2].boxes.tolist() == [[76, 57, 84, 63]]


def test_description_that_lists_nested_image_files_finds_flat_labels(tmp_path):
    write_described_dataset(tmp_path, f"val: {[f'images/val/day/{image.name}' for image in SPLITS['val']]}")
    (tmp_path / "images/val").rename(tmp_path / "day")
    (tmp_path / "images/val").mkdir()
    (tmp_path / "day").rename(tmp_path / "images/val/day")
    assert convert_to_images(read_split(tmp_path, "val")) == SPLITS["val"]
