"""AP of bootstrap resamples. Images are matched once, then weighted by their count in each resample."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from psyolo.evaluation import coco, paper
from psyolo.evaluation.curves import RECALL_STEPS, MatchResult, compute_envelope
from psyolo.evaluation.matching import IOU_50_INDEX, IOU_THRESHOLDS, EvaluationIndex

_WEIGHT_CHUNK_SIZE = 1_000_000  # resamples × detections


class _WeightedCurves(NamedTuple):
    """The precision-recall curves of one class and IoU threshold, one row per resample."""

    precision: np.ndarray  # [resamples, true positives], interpolated
    true_counts: np.ndarray  # [resamples, true positives], cumulative
    detection_counts: np.ndarray  # [resamples, 1]


def sample_bootstrap_counts(image_count: int, resample_count: int, seed: int = 0) -> np.ndarray:
    """Return how often each image occurs in each resample [resample_count, image_count]."""
    probabilities = np.full(image_count, 1 / image_count)
    counts = np.random.default_rng(seed).multinomial(image_count, probabilities, resample_count)
    return counts.astype(np.int32)


def compute_resampled_scores(index: EvaluationIndex, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each AP [resamples] by "protocol/key"; NaN for a resample without objects.

    `counts` [resamples, images] comes from `sample_bootstrap_counts`.
    """
    scores = {}
    for size, result in coco.match_by_area_range(index):
        ap = _compute_mean_ap(index, counts, result, _integrate_coco_curves)
        scores[f"coco/AP{size}"] = ap.mean(1)
        if not size:
            scores["coco/AP50"] = ap[:, IOU_50_INDEX]
    ap = _compute_mean_ap(index, counts, paper.match_top_detections(index), _integrate_paper_curves)
    return scores | {"paper/AP": ap.mean(1), "paper/AP50": ap[:, IOU_50_INDEX]}


def _compute_mean_ap(
    index: EvaluationIndex, counts: np.ndarray, result: MatchResult, integrate: Callable[..., np.ndarray]
) -> np.ndarray:
    """Return the AP [resamples, thresholds], averaged over the classes present in each resample."""
    ap_sums, class_counts = np.zeros((len(counts), len(IOU_THRESHOLDS))), np.zeros((len(counts), 1))
    for label in np.flatnonzero(index.count_objects_by_class(~result.is_ignored)).tolist():
        images = index.ground_truth.image_indices[~result.is_ignored & (index.ground_truth.labels == label)]
        object_counts = counts @ np.bincount(images, minlength=counts.shape[1])[:, None]
        class_counts += object_counts > 0
        for rows, column, curves in _iterate_weighted_curves(index, counts, result, label):
            ap = integrate(curves, object_counts[rows].clip(min=1))
            ap_sums[rows, column] += np.where(object_counts[rows, 0] > 0, ap, 0)
    return ap_sums / np.where(class_counts > 0, class_counts, np.nan)


def _iterate_weighted_curves(
    index: EvaluationIndex, counts: np.ndarray, result: MatchResult, label: int
) -> Iterator[tuple[slice, int, _WeightedCurves]]:
    """Yield (resample slice, threshold index, curves): `iterate_precision_curves` with image weights."""
    bounds, image_indices = index.class_offsets[label : label + 2], index.sorted_detections.image_indices
    counted_indices = bounds[0] + np.flatnonzero(result.is_counted[slice(*bounds)])
    class_matches = [pairs[slice(*pairs.detection_indices.searchsorted(bounds))] for pairs in result.matches]
    step = _WEIGHT_CHUNK_SIZE // max(bounds[1] - bounds[0], len(RECALL_STEPS)) + 1
    for start in range(0, len(counts), step):
        image_weights = counts[rows := slice(start, start + step)]
        cumulative_counts = np.zeros((len(image_weights), len(counted_indices) + 1), np.int32)
        image_weights.take(image_indices[counted_indices], 1).cumsum(1, out=cumulative_counts[:, 1:])
        for column, matches in enumerate(class_matches):
            if not (is_true := ~result.is_ignored[matches.object_indices]).any():
                continue
            matched_indices = matches.detection_indices
            weights = image_weights.take(image_indices[matched_indices], 1)
            ranks = cumulative_counts.take(counted_indices.searchsorted(matched_indices, "right"), 1)
            if (correction := is_true.astype(np.int32) - result.is_counted[matched_indices]).any():
                ranks = ranks + (weights * correction).cumsum(1)
            if not is_true.all():
                ranks, weights = ranks[:, is_true], weights[:, is_true]
            true_counts = weights.cumsum(1)
            precision = compute_envelope(true_counts / ranks.clip(min=1))
            yield rows, column, _WeightedCurves(precision, true_counts, cumulative_counts[:, -1:])


def _integrate_coco_curves(curves: _WeightedCurves, object_counts: np.ndarray) -> np.ndarray:
    """Return the COCO AP [resamples], given `object_counts` [resamples, 1]."""
    required_counts = np.ceil(RECALL_STEPS * object_counts - 1e-9)
    required_counts += required_counts / object_counts < RECALL_STEPS
    return _sample_precision(curves, required_counts).mean(1)


def _integrate_paper_curves(curves: _WeightedCurves, object_counts: np.ndarray) -> np.ndarray:
    """Return the paper AP [resamples], with precision extrapolated linearly to 0 at recall 1."""
    required_counts = np.floor(RECALL_STEPS * object_counts + 1e-9)
    required_counts += required_counts / object_counts <= RECALL_STEPS
    true_totals = curves.true_counts[:, -1:]
    last_precision = true_totals / curves.detection_counts.clip(min=1)
    tail = last_precision * (1 - RECALL_STEPS) * object_counts / (object_counts - true_totals).clip(min=1)
    precision = np.where(required_counts <= true_totals, _sample_precision(curves, required_counts), tail)
    return np.asarray(np.trapezoid(precision, RECALL_STEPS, axis=1))


def _sample_precision(curves: _WeightedCurves, required_counts: np.ndarray) -> np.ndarray:
    """Return the precision at `required_counts` [resamples, steps] true positives; 0 if never reached."""
    precision, true_counts, _ = curves
    # Offset each row above the previous one, so that one binary search serves all rows.
    row_stride = int(max(true_counts[:, -1].max(), required_counts.max())) + 1
    offsets = np.arange(len(precision))[:, None] * row_stride
    indices = (true_counts + offsets).ravel().searchsorted(required_counts.astype(np.int64) + offsets)
    return np.where(required_counts <= true_counts[:, -1:], precision.ravel().take(indices, mode="clip"), 0)
