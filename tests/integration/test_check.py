"""`psyolo check` on a dataset whose statistics are known."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support import dataset_writers
from tests.support.dataset_writers import CLASSES, ONE_BASED_IDS, SPLITS, AnnotatedImage
from tests.support.factories import get_cli_error, run_cli

# At input size 64 these shrink to 1/4, so stride-8 anchor points lie at 16, 48, 80, ... original pixels.
OBJECTS = [
    ("car", 8, 8, 128, 128, False),
    ("car", 8, 8, 128, 128, False),  # a duplicate
    ("car", 140, 10, 40, 40, False),
    ("bus", 34, 130, 12, 12, False),  # contains no anchor point
    ("bus", 14, 140, 4, 40, False),  # contains anchor points, but is 1 input pixel wide
    ("van", 100, 100, 0, 9, False),
    ("van", 300, 10, 9, 9, False),  # outside the image
    ("people", 150, 100, 50, 50, True),
    ("DontCare", 200, 100, 50, 50, False),
]


@pytest.fixture
def dataset(tmp_path):
    train = [AnnotatedImage("a", 256, 192, OBJECTS), AnnotatedImage("b", 256, 192, [])]
    splits = {"train": train, "val": SPLITS["val"], "test": [AnnotatedImage("c", 64, 64, [])]}
    return dataset_writers.write_coco_dataset(tmp_path / "data", splits, ONE_BASED_IDS | {"DontCare": 11})


def test_check_reports_counts_duplicates_and_samples(dataset, tmp_path, capsys):
    # A train image with the pixels of a val image, under another name and in another format.
    with Image.open(dataset / "val2017" / "val_2.jpg") as image:
        image.save(dataset / "train2017" / "b.jpg", "PNG")
    annotations_path = dataset / "annotations" / "instances_train2017.json"
    content = annotations_path.read_text().replace('256, "height": 192', '160, "height": 120', 1)
    annotations_path.write_text(content)

    report_path, figure_directory = tmp_path / "report.json", tmp_path / "figures"
    run_cli("check", dataset, "--json", report_path, "--out", figure_directory, "--train.image-size=64")
    report, stdout = json.loads(report_path.read_text()), capsys.readouterr().out
    train = report["splits"]["train"]
    assert train.pop("size_percentiles_at_input")["50"] == round(10**0.5, 1)
    assert train == {
        "images": 2,
        "objects": 5,
        "crowds": 1,
        "ignored_regions": 1,
        "images_without_objects": 1,
        "max_objects_per_image": 5,
        "by_class": dict.fromkeys(CLASSES, 0) | {"car": 2, "bus": 2, "van": 1},
        "by_size": {"small": 3, "medium": 1, "large": 1},
        "unassignable_objects": 3,
        "notes": {
            "empty boxes dropped": 1,
            "boxes far outside their image, clipped in training": 1,
            "duplicate boxes dropped": 1,
        },
    }
    assert report["splits"]["val"]["by_class"] == dict.fromkeys(CLASSES, 2)
    assert report["train_val_duplicates"] == [
        {"train": str(dataset / "train2017" / "b.jpg"), "val": str(dataset / "val2017" / "val_2.jpg")}
    ]
    for text in (
        "train: duplicate boxes dropped: 1",
        "test cannot be scored",
        "Also in train, which inflates the scores: 1 val image",
    ):
        assert text in stdout

    panel = json.loads((figure_directory / "samples-train.json").read_text())["panels"][0]
    assert panel["boxes"][:2] == [[8, 8, 136, 136], [140, 10, 180, 50]]
    with Image.open(figure_directory / "samples-train.jpg") as image:
        assert np.asarray(image).std() > 20


def test_check_on_truncated_image_raises_error_of_train(dataset, tmp_path):
    path = dataset / "val2017" / "val_1.jpg"
    path.write_bytes(path.read_bytes()[:-500])
    message = get_cli_error("check", dataset, "--out", tmp_path / "figures")
    assert str(path) in message
    assert message == get_cli_error("train", "ps-yolo-n", "--data", dataset, "--out", tmp_path / "run")
