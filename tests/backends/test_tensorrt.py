"""The graphs that TensorRT gets, run in ONNX Runtime, and psyolo's side of the TensorRT calls."""

import contextlib
import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import psyolo
from psyolo.backends import tensorrt
from psyolo.backends.base import load_export, read_export_metadata
from psyolo.backends.conversion import MatMulBoxCoder, convert_to_onnx
from psyolo.backends.exported import ExportMetadata, ExportOptions
from psyolo.backends.pytorch import PyTorchBackend
from psyolo.backends.symmetric_quantization import insert_quantization_nodes
from psyolo.ops.box_coders import DistributionBoxCoder
from psyolo.structures import Predictions
from tests.support.exports import check_tensorrt_graph, make_fake_tensorrt
from tests.support.factories import get_cli_error
from tests.support.inference import make_metadata

IMAGES = np.random.default_rng(0).integers(256, size=(5, 64, 96, 3), dtype=np.uint8)
METADATA = ExportMetadata(make_metadata(class_names=("a", "b", "c")), ExportOptions(input_shape=(2, 64, 96)))


class SmallDetector(torch.nn.Module):
    """Three convolutions at stride 8 with distribution decoding and three classes, which export quickly."""

    requires_nms = True

    def __init__(self):
        super().__init__()
        convolution, activation = torch.nn.Conv2d, torch.nn.SiLU()
        self.layers = torch.nn.Sequential(
            convolution(3, 8, 4, 4), activation, convolution(8, 8, 2, 2), activation, convolution(8, 67, 1)
        )
        self.box_coder = DistributionBoxCoder()
        for layer in self.layers[::2]:
            torch.nn.init.kaiming_normal_(layer.weight)

    def forward(self, images):
        return self.layers(images).flatten(2).transpose(1, 2)

    def decode_predictions(self, output):
        anchor_points = output[0, :, :2].float() * 0 + 4
        return Predictions(
            8 * self.box_coder.decode_boxes(output[..., :64], anchor_points),
            output[..., 64:].float().sigmoid(),
        )


@pytest.fixture(scope="session")
def small_model():
    torch.manual_seed(0)
    return SmallDetector().eval()


@pytest.fixture(scope="session")
def get_float16_graph(small_model):
    proto = convert_to_onnx(small_model, "tensorrt", (2, 64, 96), float16=True)
    return lambda: copy.deepcopy(proto)


@pytest.fixture
def engine_path(get_float16_graph, tmp_path, monkeypatch):
    """An engine of a fake tensorrt module, with the CPU in the role of the CUDA device."""
    monkeypatch.setitem(sys.modules, "tensorrt", make_fake_tensorrt())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr("psyolo.utils.device.resolve_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr("psyolo.utils.cuda_graph.CudaGraphRunner", lambda function, device: function)
    tensorrt.export_model(get_float16_graph(), METADATA.to_json(), tmp_path / "model.engine", [])
    yield tmp_path / "model.engine"
    tensorrt._get_logger.cache_clear()


def test_matmul_box_coder_matches_softmax_even_for_extreme_logits():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 50, 64, generator=generator) * torch.tensor([1, 10, 1000])[:, None, None]
    points = 100 * torch.rand(50, 2, generator=generator)
    expected = DistributionBoxCoder().decode_boxes(logits, points)
    torch.testing.assert_close(MatMulBoxCoder(16).decode_boxes(logits, points), expected)


@pytest.mark.parametrize(("int8", "score_tolerance", "box_tolerance"), [(False, 0.002, 0.2), (True, 0.03, 2)])
@pytest.mark.parametrize("image_count", [1, 2, 5])
def test_engine_matches_pytorch_for_any_batch_size(
    small_model, get_float16_graph, engine_path, image_count, int8, score_tolerance, box_tolerance
):
    tensorrt.export_model(
        get_float16_graph(), METADATA.to_json(), engine_path, [IMAGES[:2], IMAGES[2:4]] * int8
    )
    actual = load_export(engine_path, "auto")(IMAGES[:image_count])
    expected = PyTorchBackend(small_model, METADATA.model, torch.device("cpu"), "fp32")(IMAGES[:image_count])
    torch.testing.assert_close(actual.scores, expected.scores, atol=score_tolerance, rtol=0)
    torch.testing.assert_close(actual.boxes, expected.boxes, atol=box_tolerance, rtol=0)


def test_quantized_graph_meets_tensorrt_constraints(get_float16_graph):
    proto = insert_quantization_nodes(get_float16_graph(), [IMAGES[:2]])
    check_tensorrt_graph(proto)
    # The inputs and weights of the two hidden convolutions.
    assert [node.op_type for node in proto.graph.node].count("QuantizeLinear") == 4


def test_load_rejects_unusable_engine_and_options(engine_path):
    with pytest.raises(psyolo.UserError, match="not on `device` cpu"):
        load_export(engine_path, "auto", "cpu")
    with pytest.raises(psyolo.UserError, match="bf16 has no effect"):
        load_export(engine_path, "bf16")
    engine_path.write_bytes(engine_path.read_bytes()[: 4 + len(METADATA.to_json())])
    with pytest.raises(psyolo.UserError, match="Export it again"):
        load_export(engine_path, "auto")
    engine_path.write_bytes(b"ftrt" + bytes(100))  # a plan without psyolo's metadata
    with pytest.raises(psyolo.UserError, match="not a model that psyolo exported"):
        load_export(engine_path, "auto")


def test_missing_gpu_or_library_is_reported_and_metadata_stays_readable(engine_path, monkeypatch):
    arguments = "export", "visdrone-quarter-n", "--out", engine_path.with_name("new.engine")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "requires an NVIDIA GPU" in get_cli_error(*arguments)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "pip install '.[tensorrt]'" in get_cli_error(*arguments)
    assert read_export_metadata(engine_path) == METADATA
