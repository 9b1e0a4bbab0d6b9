"""Prediction on the GPU against float32 on the CPU, with pretrained weights."""

import pytest
import torch

import psyolo
from psyolo.data.image_io import read_image
from psyolo.inference.preprocessing import letterbox_images
from tests.cuda.comparison import assert_relative_errors, flatten_tensors

WEIGHTS = "visdrone-quarter-n"
IMAGE_SIZE = 512  # of the generated scenes


@pytest.fixture(scope="module")
def images(dataset_root):
    return list(map(read_image, sorted(dataset_root.glob("*-val/images/*.jpg"))))


def predict_images(images, device_name, precision):
    """Return each image's predictions before NMS, and its five best scores after NMS."""
    predictor = psyolo.load(
        WEIGHTS, device=device_name, precision=precision, image_size=IMAGE_SIZE, min_score=0
    )
    results = {"boxes": [], "scores": [], "best scores": []}
    # With CUDA graphs, the first call is eager, the second captures, and the others replay on new inputs.
    for image in images:
        boxes, scores = predictor.backend(letterbox_images([image]))
        results["boxes"].append(flatten_tensors([boxes]))
        results["scores"].append(flatten_tensors([scores]))
        results["best scores"].append(torch.from_numpy(predictor.predict_image(image).scores[:5]))
    return {name: flatten_tensors(tensors) for name, tensors in results.items()}


@pytest.fixture(scope="module")
def cpu_results(images):
    return predict_images(images, "cpu", "fp32")


def test_float32_predictions_match_cpu(device, images, cpu_results):
    results = predict_images(images, str(device), "fp32")
    assert_relative_errors(results, cpu_results, dict.fromkeys(results, 1e-3))


def test_default_predictions_use_fp16_graphs_and_match_cpu(device, images, cpu_results, monkeypatch):
    replayed_graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(graph) or replay(graph)
    )
    results = predict_images(images, str(device), "auto" if device.type == "cuda" else "fp16")
    assert_relative_errors(results, cpu_results, {"boxes": 1e-2, "scores": 5e-2, "best scores": 5e-2})
    if device.type == "cuda":
        assert psyolo.load(WEIGHTS, device=str(device)).backend.precision == "float16"
        assert len(replayed_graphs) == 2 * len(images) - 1
