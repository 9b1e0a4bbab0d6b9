"""The GPU pipeline of prediction: pinned staging, resizing and NMS on the device, and padded batches."""

import numpy as np
import pytest
import torch

import psyolo
from psyolo.data.image_io import read_image
from psyolo.inference import postprocessing
from psyolo.inference.device_preprocessing import letterbox_on_device, stage_images
from psyolo.inference.preprocessing import apply_letterboxes, plan_letterbox

IMAGE_SIZE = 320


@pytest.fixture(scope="module")
def images(dataset_root):
    """Seven images in two sizes, which have one padded size."""
    paths = sorted(dataset_root.glob("*-train/images/*.jpg"))[:7]
    return [read_image(path)[: 280 - 10 * (index % 3 == 0), :500] for index, path in enumerate(paths)]


def load_predictor(device, monkeypatch, **options):
    """Load a predictor that takes the GPU's code path on any `device`."""
    predictor = psyolo.load("visdrone-quarter-n", device=str(device), image_size=IMAGE_SIZE, **options)
    if device.type != "cuda":
        predictor.is_on_gpu = True
        monkeypatch.setattr(postprocessing, "is_gpu_batch", lambda predictions: len(predictions.scores) > 1)
    return predictor


@pytest.mark.parametrize("max_upload_pixels", [0, 10**9])
def test_device_letterbox_matches_host_within_one_gray_value(device, max_upload_pixels):
    rng = np.random.default_rng(0)
    sizes = [(333, 201), (333, 201), (96, 61), (50, 31)]
    images = [
        rng.integers(256, size=(height, width, 3), dtype=np.uint8)[..., ::-1] for width, height in sizes
    ]
    letterboxes = [plan_letterbox(size, 96) for size in sizes]
    stacks = stage_images(images, letterboxes, device, max_upload_pixels)
    assert [stack.is_pinned() for stack, _ in stacks] == [device.type == "cuda"] * 3
    actual = letterbox_on_device(stacks, 5, device).cpu().numpy().astype(int)
    assert abs(actual[:4] - apply_letterboxes(images, letterboxes)).max() <= (max_upload_pixels > 0)


@pytest.mark.parametrize("tile", [None, 256])
def test_batched_frames_match_single_frames(device, images, tile, monkeypatch):
    predictor = load_predictor(device, monkeypatch, precision="fp32", batch_size=3, min_score=0.02, tile=tile)
    images = images[:4] if tile else images
    results = predictor(images)
    assert sum(len(result.scores) for result in results) > 10
    for actual, image in zip(results, images, strict=True):
        expected = predictor.predict_image(image)
        np.testing.assert_allclose(actual.scores[:5], expected.scores[:5], atol=1e-4)
        np.testing.assert_allclose(actual.boxes[:1], expected.boxes[:1], atol=0.05)


def test_short_last_batch_replays_graph_of_full_batches(device, images, monkeypatch):
    if device.type != "cuda":
        pytest.skip("requires CUDA graphs")
    replayed_graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(graph) or replay(graph)
    )
    results = load_predictor(device, monkeypatch, batch_size=4, min_score=0.02)(images * 2)
    # Of the four batches, each of the two workers runs at most one eagerly.
    assert len(replayed_graphs) in (2, 3) and len(set(replayed_graphs)) == 1
    for first, second in zip(results[:7], results[7:], strict=True):
        np.testing.assert_allclose(first.scores[:3], second.scores[:3], atol=1e-2)
