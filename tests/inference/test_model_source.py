from pathlib import Path

import pytest

from psyolo.errors import UserError
from psyolo.inference.model_source import (
    PREDICTOR_SOURCE_TYPES,
    ConfigSource,
    DetectionsSource,
    ExportSource,
    RunSource,
    WeightsSource,
    resolve_model_source,
)
from psyolo.pretrained import list_pretrained

ALL_TYPES = (ConfigSource, RunSource, WeightsSource, ExportSource, DetectionsSource)
FILE_NAMES = """run/config.json run/best.safetensors run/last.safetensors started/config.json w.safetensors
m.onnx m.xml exported/model.xml both/model.xml both/model.onnx results.json labels/a.txt"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory of empty files. Classification reads none of them."""
    monkeypatch.chdir(tmp_path)
    for path in map(Path, FILE_NAMES.split()):
        path.parent.mkdir(exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    ("argument", "expected_type", "expected_path"),
    [
        ("run", RunSource, "run/best.safetensors"),
        ("run/last.safetensors", RunSource, "run/last.safetensors"),
        ("w.safetensors", WeightsSource, "w.safetensors"),
        ("hit-uav-n", WeightsSource, list_pretrained()["hit-uav-n"]),
        ("m.onnx", ExportSource, "m.onnx"),
        ("m.xml", ExportSource, "m.xml"),
        ("exported", ExportSource, "exported/model.xml"),
        ("results.json", DetectionsSource, "results.json"),
        ("labels", DetectionsSource, "labels"),
    ],
)
def test_resolve_classifies_path(argument, expected_type, expected_path):
    source = resolve_model_source(argument, ALL_TYPES)
    assert (type(source), source.path, source.name) == (expected_type, Path(expected_path), argument)


def test_resolve_config_name_takes_precedence_over_run_directory():
    Path("run").rename("ps-yolo-n")
    assert resolve_model_source("ps-yolo-n", ALL_TYPES).experiment.model.head == "gscd"
    assert isinstance(resolve_model_source("ps-yolo-n", PREDICTOR_SOURCE_TYPES), RunSource)


def test_resolve_with_use_last_selects_last_weights():
    source = resolve_model_source("run", ALL_TYPES, use_last=True)
    assert (source.path, source.run_directory.path) == (Path("run/last.safetensors"), Path("run"))


def test_resolve_existing_file_takes_precedence_over_pretrained_name():
    Path("hit-uav-n").touch()
    assert resolve_model_source("hit-uav-n", PREDICTOR_SOURCE_TYPES) == WeightsSource(Path("hit-uav-n"))


def test_resolve_run_that_contains_export_follows_order_of_allowed_types():
    Path("run/model.onnx").touch()
    assert isinstance(resolve_model_source("run", (RunSource, ExportSource)), RunSource)
    assert isinstance(resolve_model_source("run", (ExportSource, RunSource)), ExportSource)


@pytest.mark.parametrize(
    ("argument", "allowed_types", "message"),
    [
        ("started", ALL_TYPES, "has no best.safetensors yet"),
        ("both", ALL_TYPES, "several exports"),
        ("m.onnx", (RunSource, WeightsSource), "Expected: run directory or weights file"),
        ("labels", PREDICTOR_SOURCE_TYPES, r"no run directory, weights file or export at labels\."),
        ("runs/hit-uav", ALL_TYPES, r"at runs/hit-uav\.$"),
        ("hit-uva-n", PREDICTOR_SOURCE_TYPES, "Did you mean hit-uav-n"),
        ("ps-yollo-n", ALL_TYPES, "Did you mean ps-yolo-n"),
    ],
)
def test_resolve_rejects_invalid_argument(argument, allowed_types, message):
    with pytest.raises(UserError, match=message):
        resolve_model_source(argument, allowed_types)
