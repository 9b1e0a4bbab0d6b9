"""`psyolo eval --detections`: metrics in every dataset layout, and the safety of its output paths."""

import json
import os

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import psyolo
from psyolo.data.detection_files import write_coco_results, write_visdrone_results
from psyolo.data.formats.discovery import read_split
from tests.support.dataset_readers import read_annotated_images
from tests.support.dataset_writers import (
    LAYOUTS,
    ONE_BASED_IDS,
    SPLITS,
    make_coco_content,
    make_splits_with_object,
    write_dataset,
    write_file,
)
from tests.support.factories import get_cli_error, make_detections, run_cli
from tests.support.reference_protocols import compute_pycocotools_metrics


def make_noisy_entries(images, ids=ONE_BASED_IDS):
    """Return COCO results that detect each object twice, with up to 3 pixels of noise."""
    rng = np.random.default_rng(0)
    return [
        {
            "image_id": 7 * index,
            "file_name": image.name,
            "category_id": ids[name],
            "bbox": (box + rng.uniform(-3, 3, 4)).tolist(),
            "score": rng.random(),
        }
        for index, image in enumerate(images)
        for name, *box, _ in image.objects * 2
    ]


def evaluate_entries(data, entries, directory, **options):
    path = write_file(directory / "detections.json", json.dumps(entries))
    return psyolo.evaluate(detections=path, data=data, **options)


def compute_pycocotools_ap(images):
    ground_truth = COCO()
    ground_truth.dataset = make_coco_content(images)
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(make_noisy_entries(images)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[0]


@pytest.fixture(scope="module")
def expected_metrics(tmp_path_factory):
    """The metrics in VisDrone's layout, verified against pycocotools."""
    root = write_dataset("visdrone", tmp_path_factory.mktemp("visdrone"))
    metrics = evaluate_entries(root, make_noisy_entries(SPLITS["val"]), root)
    assert 0.2 < metrics["coco"]["AP"] == pytest.approx(compute_pycocotools_ap(SPLITS["val"]))
    return metrics


@pytest.fixture
def data(tmp_path):
    return write_dataset("visdrone", tmp_path / "data")


@pytest.fixture
def command(data, tmp_path):
    path = write_file(tmp_path / "detections.json", json.dumps(make_noisy_entries(SPLITS["val"])))
    return ["eval", "--detections", path, "--data", data]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_same_metrics_and_keeps_category_ids(layout, tmp_path, expected_metrics):
    data, entries = (
        write_dataset(layout, tmp_path / "data"),
        make_noisy_entries(SPLITS["val"], LAYOUTS[layout][1]),
    )
    metrics = evaluate_entries(data, entries, tmp_path, save_coco=tmp_path / "saved.json")
    for protocol, values in expected_metrics.items():
        expected = {key: value for key, value in values.items() if isinstance(value, float)}
        assert {key: metrics[protocol][key] for key in expected} == pytest.approx(expected)
    saved_ids = {
        entry["score"]: entry["category_id"] for entry in json.loads((tmp_path / "saved.json").read_text())
    }
    assert saved_ids == {entry["score"]: entry["category_id"] for entry in entries}


@pytest.mark.parametrize("layout", ["visdrone", "coco", "voc-roboflow"])
def test_crowd_is_read_and_scored_like_pycocotools(layout, tmp_path):
    splits = make_splits_with_object("car", 0, 0, 140, 140, True)
    data = write_dataset(layout, tmp_path / "data", splits)
    assert read_annotated_images(data) == splits
    metrics = evaluate_entries(data, make_noisy_entries(splits["val"]), tmp_path)
    assert metrics["coco"]["AP"] == pytest.approx(compute_pycocotools_ap(splits["val"]))


@pytest.mark.parametrize(
    ("write", "name"), [(write_coco_results, "detections.json"), (write_visdrone_results, "detections")]
)
def test_boxes_of_negative_size_are_scored_like_pycocotools(synthetic_dataset, tmp_path, write, name):
    split, rng = read_split(synthetic_dataset, "val"), np.random.default_rng(0)
    detections = [
        make_detections(
            image.boxes + rng.normal(0, 1.5, image.boxes.shape), rng.random(len(image.boxes)), image.labels
        )
        for image in split
    ]
    detections[0].boxes[0] = detections[0].boxes[0, [0, 3, 2, 1]]
    detections[1].boxes[0] = detections[1].boxes[0, [2, 3, 0, 1]]
    write(tmp_path / name, split, detections)
    metrics = psyolo.evaluate(detections=tmp_path / name, data=synthetic_dataset)
    assert metrics["coco"]["AP"] == pytest.approx(
        compute_pycocotools_metrics(list(split), detections, 10)["AP"]
    )


def test_empty_detection_list_gives_zero_ap(data, tmp_path):
    assert evaluate_entries(data, [], tmp_path)["coco"]["AP"] == 0


def test_order_of_json_entries_does_not_change_metrics(data, tmp_path, expected_metrics):
    assert evaluate_entries(data, make_noisy_entries(SPLITS["val"])[::-1], tmp_path) == expected_metrics


def test_image_sizes_file_replaces_missing_images(data, tmp_path, expected_metrics):
    directory = data / "VisDrone2019-DET-val"
    (directory / "images").rename(tmp_path / "moved")
    rows = "".join(f"{image.stem};{image.width};{image.height}\r\n;;\r\n" for image in SPLITS["val"])
    write_file(directory / "image_sizes.csv", f"\ufeffStem;Width;Height\r\n{rows}")
    assert evaluate_entries(data, make_noisy_entries(SPLITS["val"]), tmp_path) == expected_metrics


def test_invalid_entry_is_reported_without_traceback(command, tmp_path):
    write_file(tmp_path / "detections.json", '[{"bbox": []}]')
    assert "detections.json, detection 1: expected" in get_cli_error(*command)


def test_output_that_would_overwrite_input_is_rejected(command, data, tmp_path):
    assert "is also an input" in get_cli_error(*command, "--json", tmp_path / "detections.json")
    (config_path := tmp_path / "components.py").write_text("import psyolo\n")
    assert "would be overwritten" in get_cli_error(
        "eval", "w", "--data", data, "--config", config_path, "--json", config_path
    )
    for name in ("val", "train"):
        label_directory = data / f"VisDrone2019-DET-{name}" / "annotations"
        assert "could be overwritten" in get_cli_error(*command, "--save-visdrone", label_directory)


def test_save_visdrone_rejects_symlinked_labels_and_overwrites_own_results(command, data, tmp_path):
    link = data / "VisDrone2019-DET-val" / "annotations"
    link.symlink_to(target := link.rename(tmp_path / "labels").resolve(), target_is_directory=True)
    for directory in (link, target):
        assert "could be overwritten" in get_cli_error(*command, "--save-visdrone", directory)
    for _ in range(2):
        run_cli(*command, "--save-visdrone", tmp_path / "results")
    assert sorted(path.stem for path in (tmp_path / "results").iterdir()) == ["val_0", "val_1", "val_2"]


def test_json_output_writes_through_symlink_and_fifo_and_rejects_directory(command, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    os.mkfifo(tmp_path / "fifo")
    descriptor = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    run_cli(*command, "--json", tmp_path / "link")
    run_cli(*command, "--json", tmp_path / "fifo")
    assert os.read(descriptor, 10**5) == (tmp_path / "target").read_bytes()
    os.close(descriptor)
    assert "is a directory" in get_cli_error(*command, "--json", tmp_path)
