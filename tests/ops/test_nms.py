import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from psyolo.ops.nms import apply_batched_nms, apply_class_nms
from tests.support.factories import make_random_boxes


@pytest.mark.parametrize("seed", range(5))
def test_nms_with_large_coordinates_and_labels_matches_greedy_loop(seed):
    rng = np.random.default_rng(seed)
    boxes, labels = make_random_boxes(rng, 300, 6, 3, 6) + 20_000, rng.choice([0, 1, 9000], 300)
    ious = box_iou(*[torch.from_numpy(boxes).double()] * 2).numpy()
    expected = []
    for index, label in enumerate(labels):
        if not any(labels[other] == label and ious[index, other] > 0.5 for other in expected):
            expected.append(index)
    assert apply_class_nms(boxes, labels, 0.5).tolist() == expected


@pytest.mark.parametrize("seed", range(6))
def test_batched_nms_equals_greedy_nms_across_blocks(seed, monkeypatch):
    monkeypatch.setattr("psyolo.ops.nms._BLOCK_SIZE", 64)
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (4, 300, 2))
    boxes = np.dstack([corners, corners + rng.uniform(8, 20, corners.shape)]).astype(np.float32)
    labels, counts = rng.integers(2, size=(4, 300)), np.array([0, 64, rng.integers(300), 300])
    iou_threshold, max_count = rng.uniform(0.2, 0.7), int(rng.choice([10, 70, 500]))
    valid = np.arange(300) < counts[:, None]
    keep = apply_batched_nms(*map(torch.from_numpy, (boxes, labels, valid)), iou_threshold, max_count)
    for row, count in enumerate(counts):
        expected = apply_class_nms(boxes[row, :count], labels[row, :count], iou_threshold)[:max_count]
        assert keep[row].nonzero().flatten().tolist() == expected.tolist()
