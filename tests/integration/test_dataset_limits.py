"""Input that exceeds a documented limit is rejected in bounded time and memory."""

import json
import os
import resource
import struct
import sys
import time
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from psyolo import UserError
from psyolo.data.formats.discovery import read_split
from tests.support.dataset_writers import SPLITS, make_coco_content, write_dataset, write_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_AS and /proc")

# (layout, file to overwrite)
IMAGE_FILE = "yolo", "images/val/val_0.jpg"
TEXT_FILE = "yolo", "labels/val/val_0.txt"
YAML_FILE = "yolo", "data.yaml"
LIST_FILE = "yolo-lists", "val.txt"
JSON_FILE = "coco", "annotations/instances_val2017.json"
XML_FILE = "voc", "Annotations/val_0.xml"


@contextmanager
def limit_resources(cpu_seconds, megabytes):
    """Limit this thread's CPU time, and the growth of the process's address space."""
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + megabytes * 10**6, previous_limits[1]))
    start_time = time.thread_time()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)
    assert time.thread_time() - start_time < cpu_seconds


def make_png_header(width, height):
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def make_nested_yaml_aliases():
    aliases = "".join(
        f"a{depth + 1}: &a{depth + 1} [{', '.join([f'*a{depth}'] * 9)}]\n" for depth in range(30)
    )
    return f"a0: &a0 [x]\n{aliases}val: *a30\nnames: *a30"


def make_nested_xml_entities():
    entities = "".join(f'<!ENTITY a{depth + 1} "{f"&a{depth};" * 9}">' for depth in range(30))
    return f'<!DOCTYPE annotation [<!ENTITY a0 "x">{entities}]><annotation>&a30;</annotation>'


# Name -> (file, a function that returns its content, expected message).
CASES = {
    "pixels": (IMAGE_FILE, lambda: make_png_header(13_100, 13_100), "170 megapixels"),
    "pixels-above-pillow-limit": (IMAGE_FILE, lambda: make_png_header(10**5, 10**5), "megapixels"),
    "side-length": (IMAGE_FILE, lambda: make_png_header(10**6 + 1, 1), "1,000,000 pixels per side"),
    "boxes": (TEXT_FILE, lambda: "0 .5 .5 .1 .1\n" * 50_001, "50,000 boxes"),
    "short-rows": (TEXT_FILE, lambda: "1\n" * 15_000_000, "50,000 boxes"),
    "short-rows-with-commas": (TEXT_FILE, lambda: "1 1,1\n" * 5_000_000, "50,000 boxes"),
    "comments": (TEXT_FILE, lambda: "11#\n" * 7_000_000, "50,000 boxes"),
    "long-row": (TEXT_FILE, lambda: "0 " * 15_000_000, "1,000,000 characters"),
    "long-row-with-commas": (TEXT_FILE, lambda: "0,1 " * 7_000_000, "1,000,000 characters"),
    "whitespace": (TEXT_FILE, lambda: (" " * 10**6 + "\n") * 3 + "1", "line 4: expected"),
    "classes": (YAML_FILE, lambda: f"val: a\nnames: {list(range(10_001))}", "10,000 classes"),
    "yaml-nesting": (YAML_FILE, lambda: "names: " + "[" * 900_000, "nested"),
    "yaml-aliases": (YAML_FILE, make_nested_yaml_aliases, "requires names"),
    "list-lines": (LIST_FILE, lambda: "a\n" * 5_000_001, "5,000,000 lines"),
    "json-nesting": (JSON_FILE, lambda: '{"images":' + "[" * 10**7, "nested"),
    "json-digits": (JSON_FILE, lambda: '{"images":' + "9" * 10**7 + "}", "digits"),
    "xml-nesting": (XML_FILE, lambda: "<a>" * 10**6, "depth in document: 256"),
    "xml-elements": (XML_FILE, lambda: "<a>" + "<b/>" * 7_000_000, "1,000,000 elements"),
    "xml-entities": (XML_FILE, make_nested_xml_entities, "entities are not allowed"),
}


@pytest.mark.parametrize("case", CASES)
def test_content_over_limit_is_rejected_with_short_message(case, tmp_path):
    (layout, name), make_content, message = CASES[case]
    data, path = write_dataset(layout, tmp_path), write_file(tmp_path / name, make_content())
    with limit_resources(10, 300), pytest.raises(UserError, match=message) as error:
        read_split(data, "val")
    path.unlink()  # pytest retains temporary directories
    assert str(path) in str(error.value) and len(str(error.value)) < 400


@pytest.mark.parametrize(
    ("file", "megabytes"),
    [(TEXT_FILE, 32), (YAML_FILE, 1), (LIST_FILE, 500), (JSON_FILE, 1000), (XML_FILE, 32)],
)
def test_file_over_size_limit_is_rejected_without_reading(file, megabytes, tmp_path):
    layout, name = file
    data = write_dataset(layout, tmp_path)
    os.truncate(tmp_path / name, megabytes * 10**6 + 1)
    with limit_resources(1, 20), pytest.raises(UserError, match=f"limit of {megabytes:,} MB"):
        read_split(data, "val")
    (tmp_path / name).unlink()


def test_json_value_nested_near_parser_limit_is_rejected(tmp_path):
    layout, name = JSON_FILE
    text = (write_dataset(layout, tmp_path) / name).read_text()
    for depth in range(10_000, 100_000, 10_000):
        write_file(
            tmp_path / name, text.replace('"image_id": 0', f'"image_id": {"[" * depth}{"]" * depth}', 1)
        )
        with pytest.raises(UserError, match=r"annotation 1|nested"):
            read_split(tmp_path, "val")


def test_box_count_at_limit_is_read_and_one_more_is_rejected(tmp_path):
    layout, name = JSON_FILE
    objects = [("car", index % 250 / 2, index // 250 / 2, 4, 4, False) for index in range(50_001)]
    content = make_coco_content([replace(SPLITS["val"][0], objects=objects)])
    path = write_file(write_dataset(layout, tmp_path) / name, json.dumps(content))
    with pytest.raises(UserError, match=r"val_0\.jpg exceeds the limit of 50,000 boxes"):
        read_split(tmp_path, "val")
    write_file(path, json.dumps(content | {"annotations": content["annotations"][1:]}))
    assert len(read_split(tmp_path, "val").boxes) == 50_000
