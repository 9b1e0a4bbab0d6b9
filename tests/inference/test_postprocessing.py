import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, nms

from psyolo.inference.config import InferenceConfig
from psyolo.inference.postprocessing import select_detections, select_detections_batched
from psyolo.structures import Predictions


@pytest.mark.parametrize("max_detections", [5, 40, 5000, None])
def test_select_detections_equals_nms_on_all_candidates(max_detections):
    torch.manual_seed(0)
    corners, scores = torch.rand(1, 900, 2) * 16, torch.rand(1, 900, 3)
    boxes = torch.cat([corners, corners + 10 + 8 * torch.rand(1, 900, 2)], 2)
    config = InferenceConfig(min_score=0, nms_iou=0.3, max_detections=max_detections)
    [actual] = select_detections(Predictions(boxes, scores), config)

    boxes, scores, labels = boxes[0].repeat_interleave(3, 0), scores.flatten(), torch.arange(3).repeat(900)
    keep = batched_nms(boxes.double(), scores.double(), labels, 0.3)[:max_detections]
    np.testing.assert_array_equal(actual.boxes, boxes[keep])
    np.testing.assert_array_equal(actual.scores, scores[keep])
    np.testing.assert_array_equal(actual.labels, labels[keep])


@pytest.mark.parametrize("max_detections", [5, None])
def test_single_label_selection_equals_class_agnostic_nms_on_best_classes(max_detections):
    torch.manual_seed(0)
    corners, scores = torch.rand(2, 300, 2) * 30, torch.rand(2, 300, 3)
    predictions = Predictions(torch.cat([corners, corners + 10], 2), scores)
    config = InferenceConfig(min_score=0.6, nms_iou=0.3, multi_label=False, max_detections=max_detections)
    for results in (
        select_detections(predictions, config),
        select_detections_batched(predictions, 300, config),
    ):
        for actual, boxes, class_scores in zip(results, *predictions, strict=True):
            best_scores, labels = class_scores.max(1)
            keep = nms(boxes, best_scores, 0.3)
            keep = keep[best_scores[keep] > 0.6][:max_detections]
            np.testing.assert_array_equal(actual.boxes, boxes[keep])
            np.testing.assert_array_equal(actual.labels, labels[keep])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("min_score", "max_detections"), [(0.1, 20), (0.7, None), (1, None)])
def test_arrays_tensors_and_device_nms_select_same_detections(multi_label, min_score, max_detections):
    torch.manual_seed(0)
    corners, scores = torch.rand(3, 200, 2) * 40, torch.randperm(1800).view(3, 200, 3) / 1800
    scores[1] = 0  # an image without detections
    tensors = Predictions(torch.cat([corners, corners + 10], 2), scores)
    config = InferenceConfig(min_score=min_score, multi_label=multi_label, max_detections=max_detections)
    for results in (
        select_detections(Predictions(*(tensor.numpy() for tensor in tensors)), config),
        select_detections_batched(tensors, 600 if multi_label else 200, config),
    ):
        for actual, expected in zip(results, select_detections(tensors, config), strict=True):
            for name in ("boxes", "scores", "labels"):
                np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)


def test_tied_array_scores_are_ordered_by_anchor():
    corners = np.arange(100, dtype=np.float32).repeat(2).reshape(1, 100, 2) * 10
    predictions = Predictions(
        np.concatenate([corners, corners + 5], 2), np.full((1, 100, 1), 0.5, np.float32)
    )
    [detections] = select_detections(predictions, InferenceConfig(max_detections=4))
    assert detections.boxes[:, 0].tolist() == [0, 10, 20, 30]
