import re

import pytest

from psyolo.data.formats.discovery import read_split
from tests.support.dataset_readers import convert_to_images, get_read_error
from tests.support.dataset_writers import SPLITS, write_file, write_visdrone_dataset, write_yolo_dataset

REWRITES = {
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "commas-and-spaces": lambda text: text.replace(" ", ", "),
    "no-break-spaces": lambda text: text.replace(" ", "\xa0"),
    "decimal-commas": lambda text: text.replace(".", ","),
    "decimal-commas-semicolons": lambda text: text.replace(" ", ";").replace(".", ","),
    "decimal-commas-no-break-spaces": lambda text: text.replace(" ", "\xa0").replace(".", ","),
    "decimal-commas-quoted": lambda text: (
        re.sub(r"\S+", r'"\g<0>"', text).replace(" ", ",").replace(".", ",")
    ),
    "exponents": lambda text: re.sub(r"0\.\d+", lambda number: f"{float(number[0]):.5E}", text),
    "float-class-and-padding": lambda text: re.sub(r"(?m)^(\d) ", r"  \1.0   ", text).replace("\n", " \n\n"),
    "header-row": lambda text: "class,x_center,y_center,width,height\n" + text.replace(" ", ","),
    "excel-delimiter-line": lambda text: "sep=;\nclass;x;y;w;h\n" + text.replace(" ", ";"),
    "comments": lambda text: "# checked\n" + text.replace("\n", " # verified\n"),
    "byte-order-mark-per-row": lambda text: "".join(f"\ufeff{row}\n" for row in text.splitlines()),
    "end-of-file-character": lambda text: text + "\x1a",
}


@pytest.mark.parametrize("name", REWRITES)
def test_delimiter_and_locale_variants_give_equal_boxes(name, tmp_path):
    for path in write_yolo_dataset(tmp_path).glob("labels/val/*"):
        write_file(path, REWRITES[name](path.read_text()))
    assert convert_to_images(read_split(tmp_path, "val")) == SPLITS["val"]


@pytest.mark.parametrize("text", ["1;2;3;4;1;1;0;0\n1,024;2;3;4;1;1;0;0", '\n"1,024",2,3,4,1,1,0,0'])
def test_ambiguous_comma_is_reported_with_line(text, tmp_path):
    path = write_file(write_visdrone_dataset(tmp_path) / "VisDrone2019-DET-val/annotations/val_1.txt", text)
    assert f"{path}, line 2: the comma in 1,024 is either a thousands or a decimal" in get_read_error(
        tmp_path
    )


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#DIV/0!", "#NV"])
def test_spreadsheet_error_cell_is_not_skipped_as_comment(cell, tmp_path):
    path = write_file(
        write_yolo_dataset(tmp_path) / "labels/val/val_0.txt", f"# note\n{cell}\t.3\t.3\t.1\t.1\n"
    )
    assert f"{path}, line 2: expected a class" in get_read_error(tmp_path)


def test_possible_thousands_point_is_rejected_unless_file_has_decimals(tmp_path):
    path = write_visdrone_dataset(tmp_path) / "VisDrone2019-DET-val/annotations/val_0.txt"
    write_file(path, "1;2;3;4;1;1;0;0\n1.200;10;3;4;1;1;0;0")
    assert f"{path}, line 2: the point in 1.200 is either a thousands" in get_read_error(tmp_path)
    write_file(path, "1.200;10.5;3;4;1;1;0;0")
    assert read_split(tmp_path, "val").boxes[0, 0] == pytest.approx(1.2)


def test_extra_visdrone_column_is_ignored(tmp_path):
    for path in write_visdrone_dataset(tmp_path).glob("*-val/annotations/*"):
        write_file(path, path.read_text().replace("\n", ",17\n"))
    assert convert_to_images(read_split(tmp_path, "val")) == SPLITS["val"]
