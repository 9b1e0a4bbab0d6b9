"""Comparison of an export's outputs with PyTorch's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from psyolo.backends.base import Backend

FLOAT32_TOLERANCES = {"score": 1e-3, "box_pixels": 0.1}
_COMPARED_BOX_COUNT = 100


def measure_differences(
    reference: Backend, exported: Backend, batches: Sequence[np.ndarray]
) -> dict[str, float]:
    """Return the maximum absolute difference of the scores, and of the top-scoring boxes in input pixels.

    `batches` are uint8 [batch, height, width, 3], of which the first image is compared.
    """
    differences = []
    for batch in batches:
        expected, actual = (
            [torch.as_tensor(output[0]).cpu() for output in backend(torch.from_numpy(batch[:1]))]
            for backend in (reference, exported)
        )
        if nms := exported.embedded_nms:
            differences.append(
                _compare_detections(expected[0], expected[1], actual[0], actual[1], nms.min_score)
            )
            continue
        if reference.metadata.model.architecture == "rtdetr":
            # Queries are ordered by score, so rounding can swap two. Pair each with the nearest box.
            order = (expected[0][:, None] - actual[0]).abs().amax(2).argmin(1)
            actual = [output[order] for output in actual]
        top_indices = expected[1].amax(1).argsort(descending=True)[:_COMPARED_BOX_COUNT]
        box_differences = (expected[0] - actual[0])[top_indices]
        differences.append([float((expected[1] - actual[1]).abs().max()), float(box_differences.abs().max())])
    return dict(zip(FLOAT32_TOLERANCES, np.max(differences, 0).tolist(), strict=True))


def _compare_detections(
    expected_boxes: Tensor, expected_scores: Tensor, boxes: Tensor, scores: Tensor, min_score: float
) -> list[float]:
    """Return the score and box difference of detections after NMS from the nearest predictions before it.

    Rounding can change which of two boxes NMS keeps, but it always keeps the best score above `min_score`.
    """
    top_difference = (expected_scores.max().clamp(min=min_score) - scores.max().clamp(min=min_score)).abs()
    differences = [[float(top_difference), 0.0]]
    for box, score, label in zip(boxes[:_COMPARED_BOX_COUNT], *scores.max(1), strict=False):
        if score > 0:
            errors = torch.stack(
                [(expected_scores[:, label] - score).abs(), (expected_boxes - box).abs().amax(1)], 1
            )
            differences.append(
                errors[(errors / torch.tensor([*FLOAT32_TOLERANCES.values()])).sum(1).argmin()].tolist()
            )
    return np.max(differences, 0).tolist()
