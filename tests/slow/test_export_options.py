"""Fixed shapes, embedded NMS and TensorRT's graphs, with real models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import psyolo
from psyolo.analysis.benchmark import calibrate_batch_norm
from psyolo.api.info import describe_model
from psyolo.backends.conversion import convert_to_onnx
from psyolo.backends.exported import convert_to_float_input
from psyolo.backends.onnx import create_session
from psyolo.backends.symmetric_quantization import insert_quantization_nodes
from psyolo.checkpoint.weights import Weights
from psyolo.data.image_io import read_image
from psyolo.models.build import build_model
from tests.support.exports import check_tensorrt_graph
from tests.support.factories import get_cli_error, run_cli
from tests.support.inference import save_random_weights

WEIGHTS = "visdrone-quarter-n"
MIN_SCORE = 1e-5  # ONNX Runtime's sigmoid rounds much lower scores to 0
NMS_OPTIONS = {"min_score": 0.01, "nms_iou": 0.5, "max_detections": 50}


@pytest.fixture(scope="module")
def image(synthetic_dataset):
    return read_image(synthetic_dataset / "VisDrone2019-DET-val" / "images" / "scene_0000.jpg")[:192, :256]


@pytest.fixture(scope="module")
def nms_export(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    flags = "--input-shape 1 192 256 --nms --min-score 0.01 --nms-iou 0.5 --max-detections 50"
    run_cli("export", WEIGHTS, "--out", path, *flags.split())
    return path


def test_nms_export_and_example_match_weights(nms_export, image):
    [expected] = psyolo.load(WEIGHTS, image_size=256, precision="fp32", device="cpu", **NMS_OPTIONS)(image)
    assert len(expected.scores) > 1
    [actual] = psyolo.load(nms_export)(image)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "run_onnx_with_nms.py"))
    example_result = example["detect_objects"](create_session(nms_export.read_bytes(), 1), image)
    for boxes, scores, labels in (example_result, (actual.boxes, actual.scores, actual.labels)):
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        assert labels.tolist() == expected.labels.tolist()


def test_commands_run_on_fixed_shape_with_nms(nms_export, synthetic_dataset):
    run_cli("info", nms_export)
    assert len(psyolo.load(nms_export)([np.zeros((900, 70, 3), np.uint8)])) == 1
    assert psyolo.bench([nms_export], seconds=0, batch_sizes=[3])["models"][0]["engine"] == "onnxruntime"
    assert "NMS inside" in get_cli_error("eval", nms_export, "--data", synthetic_dataset)
    options = NMS_OPTIONS | {"multi_label": False}
    assert 0 <= psyolo.evaluate(nms_export, synthetic_dataset, **options)["coco"]["AP"] <= 1
    with pytest.raises(psyolo.UserError, match="fixed shape"):
        psyolo.evaluate(nms_export, synthetic_dataset, weather="fog", **options)


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_int8_with_nms_and_fixed_batch_stays_close_to_pytorch(synthetic_dataset, tmp_path, format_name):
    options = {"int8": True, "data": synthetic_dataset, "input_shape": (3, 192, 256), "nms": True}
    report = psyolo.export(WEIGHTS, format_name, tmp_path / "export", **options, **NMS_OPTIONS)
    assert 0 < report["score"] < 0.3
    assert report["nms"] == NMS_OPTIONS
    assert describe_model(report["path"], {})["frame_input"] == {"width": 256, "height": 192}


def test_nms_free_model_is_only_thresholded(tmp_path, image):
    path = save_random_weights(
        tmp_path / "w.safetensors", model=psyolo.get_config("yolo26-n").model, image_size=128
    )
    assert "NMS-free" in get_cli_error("export", path, "--nms", "--nms-iou", 0.5)
    options = {"min_score": 0.5, "max_detections": 300}  # more than its 252 anchors
    report = psyolo.export(path, input_shape=(1, 96, 128), nms=True, **options)
    [actual], [expected] = (
        psyolo.load(report["path"])(image),
        psyolo.load(path, precision="fp32", **options)(image),
    )
    assert len(expected.scores) > 1
    # Untrained scores saturate, so their order is arbitrary.
    np.testing.assert_allclose(np.sort(actual.boxes, 0), np.sort(expected.boxes, 0), atol=0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-score 0.5", "no effect without"),
        ("--input-shape 1 100 128", "multiples of 32"),
        ("--nms --max-detections 0", "cannot be 0"),
    ],
)
def test_export_rejects_invalid_options(tmp_path, flags, message):
    assert message in get_cli_error("export", WEIGHTS, "--out", tmp_path / "model.onnx", *flags.split())


def test_tensorrt_graphs_match_pytorch_in_onnx_runtime(image):
    float16_graph = convert_to_onnx(
        Weights.read(WEIGHTS).build_model(), "tensorrt", (1, 192, 256), float16=True
    )
    int8_graph = insert_quantization_nodes(float16_graph, [image[None]])
    expected = psyolo.load(WEIGHTS, precision="fp32", device="cpu").backend(image[None].copy())
    expected_logits = expected.scores.logit(MIN_SCORE).numpy()[0]
    for proto, max_relative_error in ((float16_graph, 0.02), (int8_graph, 0.3)):
        check_tensorrt_graph(proto)
        [boxes], [scores] = create_session(proto.SerializeToString(), 1).run(
            None, {"images": convert_to_float_input(image[None])}
        )
        error = np.linalg.norm(torch.from_numpy(scores).logit(MIN_SCORE).numpy() - expected_logits)
        assert error < max_relative_error * np.linalg.norm(expected_logits - expected_logits.mean(0))
        assert np.abs(boxes - expected.boxes.numpy()[0]).mean() < 10 * max_relative_error


@pytest.mark.parametrize("config_name", ["ps-yolo-n", "rtdetr-r18"])
def test_tensorrt_graphs_of_attention_models_are_strongly_typed(config_name, image):
    model = calibrate_batch_norm(build_model(psyolo.get_config(config_name).model, 2))
    proto = convert_to_onnx(model, "tensorrt", (1, 192, 256), float16=True)
    check_tensorrt_graph(insert_quantization_nodes(proto, [image[None]]))
