"""Datasets through `train`, `check`, `eval` and `predict`."""

import json

import numpy as np
import pytest
from PIL import Image

import psyolo
from psyolo import UserError
from psyolo.checkpoint.weights import Weights
from psyolo.inference import validation
from tests.support.dataset_writers import CLASSES, LAYOUTS, SPARSE_IDS, SPLITS, write_dataset, write_file
from tests.support.factories import MINIMAL_FLAGS, MINIMAL_OVERRIDES, get_cli_error, run_cli

ONE_EPOCH_OVERRIDES = MINIMAL_OVERRIDES | {"train.epochs": 1, "train.image_size": 64}


def get_train_error(data, run_directory, *flags):
    """Return the error message of a `train` command that must fail before it writes any run file."""
    message = get_cli_error(
        "train", "ps-yolo-n", "--data", data, "--out", run_directory, *MINIMAL_FLAGS, *flags
    )
    assert not list(run_directory.glob("[!.]*"))
    return message


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("visdrone", "VisDrone2019-DET-val/annotations/val_1.txt"),
        ("yolo", "labels/val/val_1.txt"),
        ("yolo-lists", "val.txt"),
        ("coco", "annotations/instances_val2017.json"),
        ("voc", "Annotations/train_1.xml"),
    ],
)
def test_train_with_invalid_labels_reports_line_and_writes_nothing(layout, name, tmp_path):
    data, path = write_dataset(layout, tmp_path / "data"), write_file(tmp_path / "data" / name, "\ninvalid")
    assert f"{path}, line 2: " in get_train_error(data, tmp_path / "run")


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("end_offset", [0, 100, -500])
def test_train_with_truncated_image_reports_path_and_writes_nothing(split, end_offset, tmp_path):
    path = write_dataset("yolo", tmp_path / "data") / "images" / split / f"{split}_2.jpg"
    write_file(path, path.read_bytes()[:end_offset])
    assert f"{path} is not a readable image" in get_train_error(tmp_path / "data", tmp_path / "run")


def test_train_logs_split_summary(tmp_path, caplog):
    data = write_dataset("yolo", tmp_path / "data")
    (data / "labels" / "train" / "train_0.txt").unlink()
    get_cli_error("train", "ps-yolo-n", "--data", data, "--out", tmp_path / "run", "--train.weights=missing")
    assert "train: 3 images, 10 objects; images without objects: 2; images without a label" in caplog.text


def test_check_draws_image_with_non_utf8_name(tmp_path):
    data = write_dataset("yolo", tmp_path / "data")
    for path in list(data.glob("*/val/val_0.*")):
        path.rename(path.with_stem("caf\udce9"))
    report = psyolo.check(data, tmp_path / "out", overrides={"train.image_size": 64})
    assert report["splits"]["val"]["images"] == 3


def test_read_only_coco_dataset_is_unmodified_and_its_ids_are_written_back(tmp_path):
    data, weights = write_dataset("coco-sparse", tmp_path / "data"), tmp_path / "run" / "last.safetensors"
    paths = [data, *data.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    # The superuser ignores permissions, but even a temporary file would change its directory's ctime.
    ctimes = [path.stat().st_ctime_ns for path in paths]
    psyolo.train("ps-yolo-n", data, weights.parent, overrides=ONE_EPOCH_OVERRIDES)
    psyolo.evaluate(weights, data, save_coco=tmp_path / "val.json", min_score=0)
    psyolo.predict(weights, data / "val2017", out=tmp_path / "out", min_score=0)
    assert [path.stat().st_ctime_ns for path in paths] == ctimes

    [detections] = psyolo.load(weights, min_score=0)(data / "val2017" / "val_1.jpg")
    for path in (tmp_path / "out" / "detections.json", tmp_path / "val.json"):
        entries = [entry for entry in json.loads(path.read_text()) if entry["file_name"] == "val_1.jpg"]
        category_ids = {entry["category_id"] for entry in entries}
        assert {SPARSE_IDS[name] for name in detections.names} <= category_ids <= set(SPARSE_IDS.values())
    assert {entry["image_id"] for entry in entries} == {7}


def test_evaluate_matches_classes_of_weights_by_name(trained_run_directory, tmp_path):
    def detect_objects(layout):
        path, data = tmp_path / f"{layout}.json", write_dataset(layout, tmp_path / layout)
        names = {category_id: name for name, category_id in LAYOUTS[layout][1].items()}
        psyolo.evaluate(trained_run_directory / "last.safetensors", data, save_coco=path, min_score=0)
        return [(names[entry["category_id"]], entry["bbox"]) for entry in json.loads(path.read_text())]

    assert detect_objects("voc") == detect_objects("visdrone") != []


@pytest.mark.parametrize("names", [(*CLASSES[:9], "boat"), (*CLASSES, "boat")])
def test_evaluate_rejects_weights_with_other_classes(names, trained_run_directory, tmp_path):
    write_file(write_dataset("yolo", tmp_path) / "data.yaml", f"val: images/val\nnames: {list(names)}")
    with pytest.raises(UserError, match=r" motor.* but the dataset.* boat"):
        psyolo.evaluate(trained_run_directory / "last.safetensors", tmp_path)


def test_intensity_range_of_train_is_saved_and_applied_in_predict_and_evaluate(tmp_path, monkeypatch):
    data, weights = write_dataset("yolo", tmp_path / "data"), tmp_path / "run" / "last.safetensors"
    train_image = np.linspace(7000, 8000, 64).round().astype(np.uint16)[None].repeat(48, 0)
    val_image = train_image // 2 + 3600  # a narrower range, which would be stretched if measured separately
    for path in list(data.rglob("*.jpg")):
        Image.fromarray(train_image if "train" in path.name else val_image).save(path.with_suffix(".png"))
        path.unlink()
    psyolo.train("ps-yolo-n", data, weights.parent, overrides=ONE_EPOCH_OVERRIDES)
    assert Weights.read(weights).metadata.intensity_range == (7000, 8000)

    predictor = psyolo.load(weights)
    for source in (data / "images" / "val" / "val_0.png", val_image, Image.fromarray(val_image)):
        [result] = predictor.stream(source)
        assert np.abs(result.image - (val_image[..., None] - 7000) * 0.255).max() <= 0.5

    model_inputs, letterbox_images = [], validation.letterbox_images

    def record_images(images):
        model_inputs.extend(images)
        return letterbox_images(images)

    monkeypatch.setattr(validation, "letterbox_images", record_images)
    psyolo.evaluate(weights, data)
    assert len(model_inputs) == 3 and np.array_equal(model_inputs[0], result.image)


def test_eval_with_weather_records_it_and_does_not_alter_image_cache(
    trained_run_directory, synthetic_dataset, tmp_path
):
    detections_path, metrics_path = tmp_path / "detections.json", tmp_path / "metrics.json"
    command = ("eval", trained_run_directory / "last.safetensors", "--data", synthetic_dataset)

    def run_eval(*flags):
        run_cli(*command, "--min-score=0", "--save-coco", detections_path, "--json", metrics_path, *flags)
        return detections_path.read_text()

    clear_detections = run_eval()
    assert run_eval("--weather=fog") != clear_detections
    assert json.loads(metrics_path.read_text())["coco"]["weather"] == "fog"
    assert run_eval() == clear_detections
    assert "fog" in get_cli_error(*command, "--weather=frog")
