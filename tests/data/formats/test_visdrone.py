import pytest

from psyolo import UserError
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_io import read_image
from tests.support.dataset_readers import convert_to_images, get_read_error
from tests.support.dataset_writers import SPLITS, write_file, write_visdrone_dataset

# A car, an ignored region, a box of the category others, and a motor.
LABELS = "10,20,30,40,1,4,0,0\n5,5,50,60,0,0,0,0\n1,2,3,4,0,11,0,0\n7,8,9,10,1,10,1,2\n"


@pytest.fixture
def val_directory(tmp_path):
    return write_visdrone_dataset(tmp_path) / "VisDrone2019-DET-val"


def read_with_labels(val_directory, content):
    write_file(val_directory / "annotations" / "val_0.txt", content)
    return read_split(val_directory.parent, "val")


@pytest.mark.parametrize(
    "text",
    [
        LABELS,
        LABELS.replace("\n", "\r\n"),
        LABELS.replace("\n", "\r"),
        LABELS.replace("\n", ",\n"),
        LABELS.replace("\n", "\n \n,,,,,,,\n"),
        LABELS.replace(",", ", "),
        LABELS.replace(",", ";"),
        LABELS.replace(",", "\t"),
        "".join('"' + row.replace(",", '","') + '"\n' for row in LABELS.split()),
        "\ufeff" + LABELS.strip(),
        LABELS + "10,20,30,40,1,4,0,1\n3,3,9,0,1,4,0,0\n",
    ],
)
def test_label_file_variants_give_equal_annotations(val_directory, text):
    annotations = read_with_labels(val_directory, text)[0]
    assert annotations.boxes.tolist() == [[10, 20, 40, 60], [7, 8, 16, 18]]
    assert annotations.labels.tolist() == [3, 9]
    assert annotations.ignored_regions.tolist() == [[5, 5, 55, 65]]
    assert (annotations.width, annotations.height) == (200, 150)


def test_dropped_boxes_and_missing_label_files_are_counted(val_directory):
    (val_directory / "annotations" / "val_1.txt").unlink()
    assert read_with_labels(val_directory, LABELS * 2 + "3,3,9,0,1,4,0,0\n").warning_counts == {
        "images without a label file, treated as empty": 1,
        "boxes of the category others, dropped": 2,
        "empty boxes dropped": 1,
        "duplicate boxes dropped": 2,
    }


@pytest.mark.parametrize(
    "row",
    [
        "1,2,3",
        "1,2,3,4,1,12,0,0",
        "1,2,-3,4,1,1,0,0",
        "nan,2,3,4,1,1,0,0",
        "1,2,,4,1,1,0,0",
        "1;2;3;4;1;1,5;0;0",
        "a",
    ],
)
def test_invalid_row_is_reported_with_line(val_directory, row):
    with pytest.raises(UserError, match=r"val_0\.txt, line 6: expected 8 numbers"):
        read_with_labels(val_directory, f"{LABELS}\n{row}\n")


def test_non_utf8_label_file_is_reported_with_line(val_directory):
    with pytest.raises(UserError, match=r"line 5: .*UTF-8"):
        read_with_labels(val_directory, f"{LABELS}# vérifié".encode("cp1252"))


def test_nested_directory_with_stray_files_is_read(val_directory, tmp_path):
    (val_directory / "images" / "val_2.jpg").rename(val_directory / "images" / "val_2.JPG")
    for name in ("images/.DS_Store", "images/._val_0.jpg", "images/Thumbs.db", "annotations/._val_0.txt"):
        write_file(val_directory / name, b"\0\5\26\7")
    outer_directory = tmp_path / "données 无人机" / val_directory.name
    outer_directory.mkdir(parents=True)
    val_directory.rename(outer_directory / val_directory.name)
    split = read_split(outer_directory.parent, "val")
    assert convert_to_images(split) == SPLITS["val"]
    assert read_image(split.get_image_path(2)).shape == (120, 160, 3)


def test_label_file_without_image_is_rejected(val_directory):
    (val_directory / "images" / "val_1.jpg").unlink()
    assert "val_1.txt has no image" in get_read_error(val_directory.parent)
