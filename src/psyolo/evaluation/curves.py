"""Precision curves from matches, and the reductions that turn score tables into metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from psyolo.evaluation.matching import EvaluationIndex, MatchPairs

RECALL_STEPS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class MatchResult:
    """The result of matching an EvaluationIndex under one protocol."""

    matches: list[MatchPairs]  # one entry per IoU threshold
    is_counted: np.ndarray  # [detections] bool: a false positive if unmatched
    is_ignored: np.ndarray  # [objects] bool: a match with it is neither a true nor a false positive


def compute_envelope(precision: np.ndarray) -> np.ndarray:
    """Return the interpolated precision: the maximum at or after each position of the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]


def iterate_precision_curves(index: EvaluationIndex, result: MatchResult) -> Iterator[list[np.ndarray]]:
    """Yield, per IoU threshold, each class's interpolated precision at each of its true positives.

    The envelope depends on the true positives alone, so false positives are only counted.
    """
    cumulative_counts = _count_preceding(result.is_counted)
    for matches in result.matches:
        indices = matches.detection_indices
        matched_counts = _count_preceding(result.is_counted[indices])
        # The false positives before each true positive, and before the first detection of each class.
        rows = (~result.is_ignored[matches.object_indices]).nonzero()[0]
        false_counts = cumulative_counts[indices[rows]] - matched_counts[rows]
        class_rows = indices.searchsorted(index.class_offsets)
        previous_counts = cumulative_counts[index.class_offsets] - matched_counts[class_rows]
        curves = []
        for label, (start, stop) in enumerate(pairwise(rows.searchsorted(class_rows).tolist())):
            true_counts = np.arange(1.0, stop - start + 1)
            ranks = true_counts + (false_counts[start:stop] - previous_counts[label])
            curves.append(compute_envelope(true_counts / ranks))
        yield curves


def _count_preceding(mask: np.ndarray) -> np.ndarray:
    """Return the number [N + 1] of true values before each position of `mask` [N], and in total."""
    return np.concatenate([[0], mask]).cumsum()


def compute_valid_mean(values: np.ndarray) -> float | None:
    """Return the mean of `values` without NaN, which marks a class without objects; None if all are NaN."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None


def compute_per_class_means(table: np.ndarray, class_names: Sequence[str]) -> dict[str, float | None]:
    """Average `table` [..., num_classes] over its leading axes, and key the means by class name."""
    return {name: compute_valid_mean(table[..., label, None]) for label, name in enumerate(class_names)}


def compute_truncated_fraction(group_ids: np.ndarray, max_detections: int) -> float:
    """Return the recall that a perfect detector loses if limited to `max_detections` per group.

    `group_ids` [objects] assigns each object to a group, such as its image.
    """
    return float((np.bincount(group_ids) - max_detections).clip(min=0).sum() / max(len(group_ids), 1))
