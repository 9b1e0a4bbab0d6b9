import re

import pytest

from psyolo.data.formats.discovery import read_split
from tests.support.dataset_readers import get_read_error, read_annotated_images
from tests.support.dataset_writers import (
    CLASSES,
    SPLITS,
    replace_in_file,
    write_file,
    write_roboflow_voc_dataset,
    write_voc_dataset,
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<name>car", "<name>carr", ", line 7: unknown class 'carr'. Did you mean car?"),
        ("<name>car", "<name>", ", line 7: expected a name"),
        ("car</name>", "car</nam>", ", line 7: invalid XML"),
        ("<xmin>", "<xmin>x", ", line 4: expected <xmin> with a number"),
        ("<width>131", "<width>1,024", ", line 3: the comma in 1,024"),
        ("<width>131", "<width>262", " declares a size of 262x177 for val_1.jpg"),
        ("<annotation>", '<?xml version="1.0"?>\n<!DOCTYPE a [<!ENTITY b "c">]>', ", line 2: XML entities"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_invalid_file_is_reported_with_line(old, new, message, newline, tmp_path):
    path = replace_in_file(write_voc_dataset(tmp_path) / "Annotations" / "val_1.xml", old, new)
    write_file(path, path.read_text().replace("\n", newline))
    assert f"{path}{message}" in get_read_error(tmp_path)


def test_external_dtd_is_not_loaded(tmp_path):
    dtd_path = write_file(tmp_path / "names.dtd", '<!ENTITY name "car">')
    path = replace_in_file(write_voc_dataset(tmp_path) / "Annotations" / "val_1.xml", ">car<", ">&name;<")
    replace_in_file(path, "<annotation>", f'<!DOCTYPE annotation SYSTEM "{dtd_path}"><annotation>')
    assert f"{path}, line 7: expected a name" in get_read_error(tmp_path)


def test_class_name_in_undeclared_code_page_is_rejected(tmp_path):
    path = write_voc_dataset(tmp_path) / "Annotations" / "train_1.xml"
    write_file(path, path.read_text().replace("<name>car", "<name>vélo").encode("cp1252"))
    assert f"{path}, line 7: the class name is not UTF-8" in get_read_error(tmp_path)


@pytest.mark.parametrize("declaration", ["", '<?xml version="1.0" encoding="GBK"?>'])
def test_image_path_in_windows_code_page_is_read(declaration, tmp_path):
    for path in write_voc_dataset(tmp_path).glob("Annotations/*"):
        text = path.read_text().replace("<size>", "<path>D:\\无人机\\a.jpg</path><size>")
        write_file(path, (declaration + text).encode("gbk"))
    assert read_annotated_images(tmp_path) == SPLITS


@pytest.mark.parametrize(
    ("declared_encoding", "encoding"), [("GBK", "gbk"), ("GBK", "utf-8"), ("UTF-16", "utf-16")]
)
def test_non_ascii_class_name_is_decoded(declared_encoding, encoding, tmp_path):
    for path in write_voc_dataset(tmp_path).glob("Annotations/*"):
        text = f'<?xml version="1.0" encoding="{declared_encoding}"?>{path.read_text()}'
        write_file(path, text.replace(">car<", ">汽车<").encode(encoding))
    assert read_annotated_images(tmp_path)["val"][0].objects[CLASSES.index("car")][0] == "汽车"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: re.sub(r"</?\w+", lambda tag: tag[0].upper(), text),
        lambda text: text.replace("<annotation>", '<annotation xmlns="urn:example" verified="yes">'),
        lambda text: text.replace("<name>", "<name> <!-- checked --> "),
        lambda text: re.sub(r"<name>(.*?)<", r"<name><![CDATA[\1]]><", text),
    ],
    ids=["uppercase-tags", "namespace", "comments", "cdata"],
)
def test_xml_syntax_variants_give_equal_annotations(rewrite, tmp_path):
    for path in write_voc_dataset(tmp_path).glob("Annotations/*"):
        write_file(path, rewrite(path.read_text()))
    assert read_annotated_images(tmp_path) == SPLITS


def test_splits_under_images_and_annotations_are_read_despite_unrelated_yaml(tmp_path):
    data = tmp_path / "data"
    for path in write_roboflow_voc_dataset(tmp_path / "source").glob("*/*"):
        directory = data / ("annotations" if path.suffix == ".xml" else "images") / path.parent.name
        write_file(directory / path.name, path.read_bytes())
    write_file(data / "classes.txt", "\n".join(["__background__", *CLASSES]))
    write_file(data / "config.yaml", "class_names: [a]\ntrain: true")
    assert read_annotated_images(data) == SPLITS
    assert read_split(data, "val").class_names == CLASSES
