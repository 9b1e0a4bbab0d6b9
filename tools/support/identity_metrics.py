"""IDF1 (Ristani et al., 2016), without classes."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from scipy.optimize import linear_sum_assignment

from psyolo.ops.boxes_numpy import compute_iou


def count_identity_matches(frames: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return (IDTP, true boxes, predicted boxes) of one sequence, at an IoU of 0.5.

    Each of `frames` has the true and the predicted rows (x1, y1, x2, y2, ID).
    """
    pair_counts: Counter[tuple[float, float]] = Counter()
    true_count = predicted_count = 0
    for true_rows, predicted_rows in frames:
        rows, columns = np.nonzero(compute_iou(true_rows[:, None, :4], predicted_rows[None, :, :4]) >= 0.5)
        pair_counts.update(zip(true_rows[rows, 4].tolist(), predicted_rows[columns, 4].tolist(), strict=True))
        true_count, predicted_count = true_count + len(true_rows), predicted_count + len(predicted_rows)
    pairs = np.reshape(list(pair_counts), (-1, 2))
    rows, columns = (np.unique(ids, return_inverse=True)[1] for ids in pairs.T)
    overlaps = np.zeros((rows.max(initial=0) + 1, columns.max(initial=0) + 1), int)
    overlaps[rows, columns] = list(pair_counts.values())
    return np.array(
        [overlaps[linear_sum_assignment(overlaps, maximize=True)].sum(), true_count, predicted_count]
    )


def compute_idf1(counts: np.ndarray) -> float:
    """Return the IDF1 of the pooled results [sequences, 3] of `count_identity_matches`."""
    match_count, true_count, predicted_count = counts.sum(0)
    return float(2 * match_count / (true_count + predicted_count))
