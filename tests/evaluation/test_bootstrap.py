import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psyolo.evaluation.bootstrap import compute_resampled_scores, sample_bootstrap_counts
from psyolo.evaluation.evaluator import compute_metrics
from psyolo.evaluation.matching import EvaluationIndex
from tests.support.factories import make_annotations, make_detections, make_random_boxes


def make_random_image(rng):
    """Return annotations with crowds, and detections with duplicates, misses and false positives."""
    object_count, false_count = rng.integers(0, 7, 2)
    boxes, labels = make_random_boxes(rng, object_count, 200, 8, 130), rng.integers(3, size=object_count)
    annotations = make_annotations(boxes, labels, rng.random(object_count) < 0.15)
    jittered_boxes = [boxes + rng.normal(0, 2, boxes.shape) for _ in range(2)]
    boxes = np.vstack([*jittered_boxes, make_random_boxes(rng, false_count, 200, 8, 130)])
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    labels = np.concatenate([labels, labels, rng.integers(3, size=false_count)])
    keep_mask = rng.random(len(boxes)) < 0.7
    return annotations, make_detections(boxes[keep_mask], rng.random(keep_mask.sum()), labels[keep_mask])


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_resampled_scores_equal_scores_of_repeated_images(seed, image_count):
    rng = np.random.default_rng(seed)
    images = [make_random_image(rng) for _ in range(image_count)]
    counts = sample_bootstrap_counts(image_count, 4, seed)
    assert (counts.sum(1) == image_count).all()
    scores = compute_resampled_scores(EvaluationIndex(*zip(*images, strict=True), 3), counts)
    for row, image_counts in enumerate(counts):
        resample = [images[index] for index in np.repeat(np.arange(image_count), image_counts)]
        metrics = compute_metrics(*zip(*resample, strict=True), ["a", "b", "c"], ["coco", "paper"])
        for name, values in scores.items():
            protocol, key = name.split("/")
            expected = metrics[protocol][key]
            assert values[row] == pytest.approx(np.nan if expected is None else expected, nan_ok=True), name
