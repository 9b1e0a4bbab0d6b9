"""Embedded NMS and fixed shapes, on a graph that reads its predictions from the pixels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from psyolo.backends import exported
from psyolo.backends.base import EXPORT_FORMATS, load_export
from psyolo.backends.class_mapping import ClassMappedBackend
from psyolo.backends.exported import EmbeddedNms, ExportMetadata, ExportOptions, get_thread_count
from psyolo.backends.nms_graph import append_nms
from psyolo.backends.onnx import create_session
from psyolo.errors import UserError
from psyolo.inference.config import PREDICTION_DEFAULTS, InferenceConfig
from psyolo.inference.predictor import Predictor
from tests.support.inference import make_metadata

# 96 anchors for a 64x64 image. Each takes a corner, a size and three class scores from random projections.
GRAPH = """<ir_version: 10, opset_import: ["": 18]>
graph (float[{batch}, 3, 64, 64] images) => (float[{batch}, 96, 4] boxes, float[{batch}, 96, 3] scores)
<int64[3] shape = {{-1, 96, 128}}, int64[3] sizes = {{2, 2, 3}}, float scale = {{32}}> {{
    rows = Reshape (images, shape)
    logits = MatMul (rows, projection)
    unit_values = Sigmoid (logits)
    unit_corners, unit_sizes, class_values = Split <axis = 2> (unit_values, sizes)
    unit_ends = Add (unit_corners, unit_sizes)
    unit_boxes = Concat <axis = 2> (unit_corners, unit_ends)
    boxes = Mul (unit_boxes, scale)
    scores = Mul (class_values, class_values)
}}"""
IMAGES = np.random.default_rng(0).integers(256, size=(5, 64, 64, 3), dtype=np.uint8)
IMAGES[1] = 0  # all of its scores are 0.25
NMS = EmbeddedNms(min_score=0.3, nms_iou=0.4, max_detections=200)


def write_export(directory, format_name="onnx", nms=None, batch_size=None):
    proto = onnx.parser.parse_model(GRAPH.format(batch=batch_size or "batch"))
    projection = np.random.default_rng(1).normal(0, 0.3, (128, 7)).astype(np.float32)
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(projection - projection.mean(0), "projection")
    )
    if nms:
        append_nms(proto, nms)
    options = ExportOptions(
        requires_nms=not nms, embedded_nms=nms, input_shape=batch_size and (batch_size, 64, 64)
    )
    metadata = ExportMetadata(make_metadata(class_names=("a", "b", "c"), image_size=64), options)
    path = directory / f"{bool(nms)}{EXPORT_FORMATS[format_name].suffixes[0]}"
    EXPORT_FORMATS[format_name].export_model(proto, metadata.to_json(), path, [])
    return path


def load_predictor(path):
    return Predictor(load_export(path, "fp32"), PREDICTION_DEFAULTS)


def assert_same_detections(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
@pytest.mark.parametrize(
    ("nms_iou", "max_detections", "batch_size"), [(0.4, 200, None), (0.6, 7, 2), (None, 200, 3), (0, 7, None)]
)
def test_embedded_nms_matches_postprocessing(tmp_path, format_name, nms_iou, max_detections, batch_size):
    nms = EmbeddedNms(min_score=0.3, nms_iou=nms_iou, max_detections=max_detections)
    settings = nms.model_dump() | {"nms_iou": 1 if nms_iou is None else nms_iou}
    expected = load_predictor(write_export(tmp_path))(list(IMAGES), **settings)
    assert len(expected[0].scores) > 1 and len(expected[1].scores) == 0
    assert_same_detections(
        load_predictor(write_export(tmp_path, format_name, nms, batch_size))(list(IMAGES)), expected
    )


def test_outputs_have_documented_shapes_order_and_padding(tmp_path):
    session = create_session(write_export(tmp_path, nms=NMS, batch_size=2).read_bytes(), 1)
    shapes = {output.name: output.shape for output in session.get_outputs()}
    assert shapes == {"boxes": [2, 200, 4], "scores": [2, 200], "labels": [2, 200], "counts": [2]}
    boxes, scores, labels, counts = session.run(
        None, {"images": IMAGES[:2].transpose(0, 3, 1, 2) / np.float32(255)}
    )
    is_padding = np.arange(200) >= counts[:, None]
    assert counts[0] > counts[1] == 0 and (np.diff(scores) <= 0).all() and (scores[~is_padding] > 0.3).all()
    assert not boxes[is_padding].any() and not scores[is_padding].any() and (labels[is_padding] == -1).all()


def test_stricter_thresholds_are_exact(tmp_path):
    actual = load_predictor(write_export(tmp_path, nms=NMS))(list(IMAGES), min_score=0.6, max_detections=9)
    expected = load_predictor(write_export(tmp_path))(
        list(IMAGES), min_score=0.6, max_detections=9, nms_iou=0.4
    )
    assert_same_detections(actual, expected)


@pytest.mark.parametrize(
    "options",
    [{"min_score": 0.1}, {"nms_iou": 0.7}, {"nms_iou": 1}, {"multi_label": True}, {"max_detections": 201}],
)
def test_setting_that_embedded_nms_overrides_is_rejected(tmp_path, options):
    with pytest.raises(UserError, match=f"NMS inside, which requires `{next(iter(options))}`"):
        load_predictor(write_export(tmp_path, nms=NMS))(IMAGES[0], **options)


def test_evaluation_defaults_are_rejected_even_behind_class_mapping(tmp_path):
    backend = ClassMappedBackend(load_export(write_export(tmp_path, nms=NMS), "fp32"), {"b": "a"}, ["a", "c"])
    assert backend(IMAGES).scores.shape == (5, 200, 2)
    with pytest.raises(UserError, match=r"`min_score` of at least 0\.3 \(not 0\.001\)"):
        Predictor(backend, InferenceConfig())


def test_reaching_max_detections_logs_warning(tmp_path, caplog):
    exported._warn_about_truncation.cache_clear()
    load_export(write_export(tmp_path, nms=NMS), "fp32")(IMAGES)
    assert not caplog.text
    load_export(write_export(tmp_path, nms=NMS.model_copy(update={"max_detections": 2})), "fp32")(IMAGES)
    assert "objects may be missing" in caplog.text


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_concurrent_calls_with_fixed_batch_size_match_sequential_ones(tmp_path, format_name):
    expected = load_export(write_export(tmp_path), "fp32")(IMAGES).boxes
    backend = load_export(write_export(tmp_path, format_name, batch_size=2), "fp32").divide_threads(2)
    starts = [0, 1, 2, 3, 4] * 8
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda start: backend(IMAGES[start:]), starts))
    for start, result in zip(starts, results, strict=True):
        np.testing.assert_allclose(result.boxes, expected[start:], atol=1e-3)


@pytest.mark.parametrize(("limit", "expected"), [("", 4), ("2", 2), ("16", 4), ("0", 4), ("many", 4)])
def test_thread_count_is_the_lower_of_affinity_and_omp_num_threads(monkeypatch, limit, expected):
    monkeypatch.setattr(exported, "get_cpu_count", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert get_thread_count() == expected
