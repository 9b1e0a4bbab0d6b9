"""Real TensorRT engines against float32 on the CPU. Skipped without the tensorrt extra."""

import pytest
import torch

import psyolo
from psyolo.data.image_io import read_image, resize_longest_side
from psyolo.inference.preprocessing import letterbox_images

pytest.importorskip("tensorrt")
WEIGHTS = "visdrone-quarter-n"


@pytest.mark.parametrize(("int8", "max_relative_error"), [(False, 0.02), (True, 0.3)])
def test_engine_matches_cpu(device, dataset_root, tmp_path, int8, max_relative_error):
    if device.type != "cuda":
        pytest.skip("requires a CUDA device")
    if int8:
        pytest.importorskip("onnxruntime")
    images = [
        resize_longest_side(read_image(path), 512) for path in sorted(dataset_root.glob("*-val/images/*.jpg"))
    ]
    batch, path = letterbox_images(images), tmp_path / "model.engine"
    psyolo.export(
        WEIGHTS, out=path, input_shape=(2, *batch.shape[1:3]), int8=int8, data=dataset_root if int8 else None
    )
    predictor, reference = (
        psyolo.load(path, device=str(device)),
        psyolo.load(WEIGHTS, device="cpu", precision="fp32"),
    )
    # The first call of each batch size is eager, the second captures a CUDA graph, and the others replay it.
    for inputs in (batch[:2], batch[1:], batch[:2], batch, batch[:1], batch[2:], batch[1:2]):
        actual, expected = predictor.backend(torch.from_numpy(inputs).to(device)), reference.backend(inputs)
        assert actual.boxes.is_cuda and actual.scores.is_cuda
        assert (actual.boxes.cpu() - expected.boxes).abs().mean() < 10 * max_relative_error
        actual_logits, expected_logits = actual.scores.cpu().logit(1e-5), expected.scores.logit(1e-5)
        assert (actual_logits - expected_logits).norm() < max_relative_error * (
            expected_logits - expected_logits.mean(1, True)
        ).norm()
    assert [len(result.scores) for result in predictor(images, min_score=0, max_detections=5)] == [5] * 3
