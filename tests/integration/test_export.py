"""ONNX and OpenVINO exports. The fixtures convert each model to ONNX only once."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import psyolo
from psyolo.analysis.benchmark import calibrate_batch_norm
from psyolo.backends.base import EXPORT_FORMATS, load_export
from psyolo.backends.conversion import convert_to_onnx
from psyolo.backends.pytorch import PyTorchBackend
from psyolo.checkpoint.migrations import FORMAT_VERSION
from psyolo.checkpoint.weights import Weights
from psyolo.data.image_io import read_image, resize_longest_side
from psyolo.inference.preprocessing import letterbox_images
from psyolo.models.build import build_model
from psyolo.models.config import ModelConfig
from psyolo.pretrained import list_pretrained
from psyolo.structures import Predictions
from psyolo.utils.imports import import_optional
from tests.support import export_worker
from tests.support.factories import get_cli_error, run_cli
from tests.support.inference import make_metadata, save_random_weights

# Marked as supported in onnx-tensorrt's docs/operators.md.
TENSORRT_OPERATORS = """Add Cast Clip Concat Constant ConstantOfShape Conv Div Exp Expand Gather
InstanceNormalization MatMul Max MaxPool Mul Neg Pow Range ReduceL2 ReduceMax ReduceSum Relu Reshape Resize
Shape Sigmoid Slice Softmax Split Squeeze Sub Transpose Unsqueeze"""
PRETRAINED_NAME = "visdrone-quarter-n"
MAIN_MODEL = psyolo.get_config("ps-yolo-n").model
# The components of the paper's models and of plus that MAIN_MODEL and the pretrained model lack.
OTHER_MODELS = [
    ModelConfig(c3k_block="mu", head="gscd-prose"),
    ModelConfig(family="yolov8", attention="c2kd", neck="bifpn-prose"),
    ModelConfig(family="plus", attention="none", neck="plus", head="plus", level_count=4),
]


@pytest.fixture(scope="session")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "weights.safetensors"
    fields = {"class_names": ("car", "véhicule"), "category_ids": (3, 90), "training": {"path": str(path)}}
    return save_random_weights(path, model=MAIN_MODEL, image_size=160, **fields)


@pytest.fixture(scope="session")
def export_directories(weights_path):
    """The float exports of `weights_path`, by format."""
    with export_worker.cache_onnx_conversion():
        return {
            name: Path(psyolo.export(weights_path, name, weights_path.with_name(name))["path"])
            for name in ("onnx", "openvino")
        }


@pytest.fixture(scope="session")
def worker_result(export_directories, synthetic_dataset, tmp_path_factory):
    """The outcome of export_worker.py, on trained weights: untrained ones amplify INT8 rounding."""
    directory, weights_path = (
        tmp_path_factory.mktemp("cwd"),
        tmp_path_factory.mktemp("int8") / "w.safetensors",
    )
    pretrained = Weights.read(PRETRAINED_NAME)
    Weights(pretrained.tensors, pretrained.metadata.model_copy(update={"image_size": 256})).save(weights_path)
    arguments = [export_directories["openvino"], weights_path, synthetic_dataset]
    # The worker must disable telemetry itself.
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    process = subprocess.run(
        [sys.executable, export_worker.__file__, *arguments],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return SimpleNamespace(stdout=process.stdout, working_directory=directory, weights_path=weights_path)


@pytest.fixture(scope="session")
def image_path(synthetic_dataset):
    return synthetic_dataset / "VisDrone2019-DET-val" / "images" / "scene_0000.jpg"


def compute_relative_error(actual, expected):
    """Return the error of [anchors, channels] values, relative to their variation over the anchors."""
    return (actual - expected).norm() / (expected - expected.mean(0)).norm()


def list_unsupported_operators(onnx_path):
    return {node.op_type for node in onnx.load(onnx_path).graph.node} - set(TENSORRT_OPERATORS.split())


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_export_matches_pytorch_for_any_input_shape(
    weights_path, export_directories, image_path, format_name
):
    options = {"min_score": 0, "max_detections": 10, "precision": "fp32"}
    reference, exported = (psyolo.load(p, **options) for p in (weights_path, export_directories[format_name]))
    assert (exported.class_names, exported.metadata.category_ids) == (("car", "véhicule"), (3, 90))
    images = [read_image(image_path)[:, :200], read_image(image_path)[:131]]
    for actual, expected in zip(exported(images), reference(images), strict=True):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
        assert actual.names == expected.names
    batch = torch.randint(256, (3, 64, 224, 3), dtype=torch.uint8)
    for actual, expected in zip(exported.backend(batch.numpy()), reference.backend(batch), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02, rtol=1e-3)


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_export_contains_no_local_path(weights_path, export_directories, format_name):
    content = b"".join(path.read_bytes() for path in export_directories[format_name].iterdir())
    assert b"class_names" in content
    assert bytes(weights_path.parent) not in content
    assert b"psyolo/models" not in content


def test_main_and_pretrained_models_use_only_tensorrt_operators(export_directories, worker_result):
    assert not list_unsupported_operators(export_directories["onnx"] / "model.onnx")
    assert not list_unsupported_operators(worker_result.working_directory / f"{PRETRAINED_NAME}.onnx")


@pytest.mark.parametrize("model", OTHER_MODELS, ids=lambda model: model.family)
@pytest.mark.slow
def test_other_models_use_only_tensorrt_operators(model, tmp_path):
    save_random_weights(tmp_path / "best.safetensors", model=model)
    psyolo.export(tmp_path)  # as a run directory
    assert not list_unsupported_operators(tmp_path / "best.onnx")


def test_convert_to_onnx_rejects_static_batch_size():
    class StaticBatchModel(torch.nn.Module):
        def forward(self, images):
            return images.reshape(len(images), -1, 4)

        def decode_predictions(self, output):
            return Predictions(output, output.sigmoid())

    with pytest.raises(psyolo.UserError, match="one input size"):
        convert_to_onnx(StaticBatchModel(), "onnx")


def test_onnx_example_matches_predictor(export_directories, image_path):
    onnxruntime, image = import_optional("onnxruntime", "onnx"), read_image(image_path)[:, :333]
    example_path = Path(__file__).parents[2] / "examples" / "run_onnx.py"
    detect_objects = runpy.run_path(str(example_path))["detect_objects"]
    [expected] = psyolo.load(export_directories["onnx"], min_score=0, max_detections=12)(image)
    session = onnxruntime.InferenceSession(export_directories["onnx"] / "model.onnx")
    rows = detect_objects(session, image, float(expected.scores[-2:].mean()))
    names, _, boxes = zip(*sorted(rows, key=lambda row: -row[1]), strict=True)
    assert list(names) == expected.names[:-1]
    np.testing.assert_allclose(boxes, expected.boxes[:-1], atol=0.01)


def test_export_of_pretrained_model_goes_to_working_directory(worker_result):
    exported = psyolo.load(worker_result.working_directory / f"{PRETRAINED_NAME}.onnx")
    assert exported.class_names == Weights.read(PRETRAINED_NAME).metadata.class_names
    assert not list(list_pretrained()[PRETRAINED_NAME].parent.glob("*.onnx"))


def test_export_and_quantization_open_no_connection(worker_result):
    assert "CONNECTION" not in worker_result.stdout
    assert "openvino_telemetry: None" in worker_result.stdout


def test_export_with_data_prints_val_metrics(worker_result):
    assert "coco on val" in worker_result.stdout


def test_int8_onnx_keeps_output_layers_in_float(worker_result):
    graph = onnx.load(worker_result.working_directory / "int8.onnx").graph
    producers = {output: node for node in graph.node for output in node.output}
    operators = [node.op_type for node in graph.node]
    assert operators.count("QuantizeLinear") > operators.count("Conv") / 2
    pending, decoding_operators = [producers["boxes"], producers["scores"]], set()
    while pending:
        decoding_operators.add((node := pending.pop()).op_type)
        if node.op_type not in ("Conv", "Shape"):
            pending += [producers[name] for name in node.input if name in producers]
    assert "Conv" in decoding_operators
    assert "DequantizeLinear" not in decoding_operators


def test_int8_openvino_logits_are_close_to_float(worker_result, image_path):
    reference = psyolo.load(worker_result.weights_path, precision="fp32")
    exported = psyolo.load(worker_result.weights_path.with_name("w-int8.xml"))
    assert exported.backend.precision == "int8"
    batch = letterbox_images([resize_longest_side(read_image(image_path), reference.image_size)])
    expected, actual = (torch.as_tensor(p.backend(batch).scores).logit()[0] for p in (reference, exported))
    assert compute_relative_error(actual, expected) < 0.2


def test_int8_openvino_computes_split_of_quantized_tensor(tmp_path):
    """OpenVINO's error is about 1.5 if this model is quantized as ONNX and then converted."""

    class SplitModel(torch.nn.Sequential):
        requires_nms = True

        def decode_predictions(self, output):
            logits = output.flatten(2).transpose(1, 2)
            return Predictions(logits, logits.sigmoid())

    torch.manual_seed(0)
    backbone = build_model(ModelConfig(), 1).backbone  # b2 has a C3k2 stage, which splits its channels
    model = calibrate_batch_norm(SplitModel(backbone.stem, backbone.b2, torch.nn.Conv2d(64, 4, 1))).eval()
    batches, metadata = torch.randint(256, (4, 1, 64, 64, 3), dtype=torch.uint8).unbind(), make_metadata()
    metadata_json = json.dumps(metadata.to_dict() | {"format_version": FORMAT_VERSION, "int8": True})
    proto, arrays = convert_to_onnx(model, "openvino"), [batch.numpy() for batch in batches]
    EXPORT_FORMATS["openvino"].export_model(proto, metadata_json, tmp_path / "model.xml", arrays)
    actual = torch.from_numpy(load_export(tmp_path / "model.xml", "fp32")(arrays[0]).boxes[0])
    expected = PyTorchBackend(model, metadata, torch.device("cpu"), "fp32")(batches[0]).boxes[0]
    assert compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("step_name", ["loading", "calibration"])
def test_signal_after_openvino_use_does_not_crash_process(worker_result, step_name):
    assert f"SIGINT handled after {step_name}" in worker_result.stdout


def test_predict_with_export_writes_its_category_ids(export_directories, image_path, tmp_path):
    run_cli("predict", export_directories["openvino"], image_path, "--out", tmp_path, "--min-score", 0)
    entries = json.loads((tmp_path / "detections.json").read_text())
    assert {entry["category_id"] for entry in entries} == {3, 90}


def test_bench_runs_each_export_in_its_runtime(export_directories):
    results = psyolo.bench(list(export_directories.values()), seconds=0, batch_sizes=[3])["models"]
    assert [result["engine"] for result in results] == ["onnxruntime", "openvino"]
    for result in results:
        [throughput] = result["throughput"]
        assert (throughput["batch_size"], throughput["peak_memory_mb"]) == (3, None)
        # Batching changes the time per image by far less than this factor, and a wrong unit by more.
        assert 0.02 < throughput["images_per_second"] * result["latency_ms"]["network"]["median"] / 1000 < 50


def test_export_rejects_invalid_arguments(weights_path, export_directories):
    assert "would be overwritten" in get_cli_error(
        "export", weights_path, "--out", export_directories["onnx"]
    )
    assert "is also an input" in get_cli_error("export", weights_path, "--out", weights_path)
    assert "implies openvino" in get_cli_error("export", weights_path, "--format", "onnx", "--out", "m.xml")
    assert "--int8 requires --data" in get_cli_error("export", weights_path, "--int8")
    assert "Cannot use the export" in get_cli_error("export", export_directories["onnx"])


def test_export_without_library_names_the_extra(weights_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install '.[openvino]'" in get_cli_error("export", weights_path, "--format", "openvino")


def test_load_rejects_corrupt_export_and_unsupported_options(export_directories, tmp_path):
    (tmp_path / "other.onnx").write_bytes(b"not a graph")
    assert "not a model that psyolo exported" in get_cli_error("info", tmp_path / "other.onnx")
    with pytest.raises(psyolo.UserError, match="exports run on the CPU"):
        psyolo.load(export_directories["onnx"], device="cuda")
    with pytest.raises(psyolo.UserError, match="does not support `precision` fp16"):
        psyolo.load(export_directories["onnx"], precision="fp16")
