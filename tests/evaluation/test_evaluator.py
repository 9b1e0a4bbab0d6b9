from dataclasses import replace

import numpy as np
import pytest

from psyolo.evaluation.evaluator import compute_metrics
from tests.support.factories import make_annotations, make_detections, make_random_boxes
from tests.support.reference_protocols import (
    compute_pycocotools_metrics,
    compute_reference_visdrone_metrics,
    run_pycocotools,
)

CLASS_NAMES = ["a", "b", "c"]


def make_random_case(seed):
    """Include dense and empty images, crowds, ignored regions and negative sizes. Odd seeds produce ties."""
    rng = np.random.default_rng(seed)
    grid_step = 8 if seed % 2 else 1 / 64
    annotations, detections = [], []
    for image_index in range(6):
        count = rng.choice([0, 3, 25]) if image_index else 10
        object_boxes = make_random_boxes(rng, count, rng.choice([30, 300]), 8, rng.choice([40, 150]))
        object_boxes = (object_boxes / grid_step).round() * grid_step
        labels = rng.integers(rng.integers(1, 4), size=count)
        regions = make_random_boxes(rng, rng.choice([0, 3]), 350, 0, 100).round()
        annotations.append(make_annotations(object_boxes, labels, rng.random(count) < 0.15, regions))

        detected = rng.integers(max(count, 1), size=rng.choice([0, 1, 3]) * count)
        false_count = rng.choice([0, 8])
        boxes = np.vstack([object_boxes[detected], make_random_boxes(rng, false_count, 420, 0, 120) - 20])
        boxes = ((boxes + rng.normal(0, 3, boxes.shape)) / grid_step).round() * grid_step
        for axis in (0, 1):
            is_inverted = rng.random(len(boxes)) < 0.1
            boxes[is_inverted, axis::2] = boxes[is_inverted, axis::2][:, ::-1]
        scores = rng.random(len(boxes)).round(1 if seed % 2 else 9)
        detections.append(
            make_detections(boxes, scores, [*labels[detected], *rng.integers(3, size=false_count)])
        )
    return annotations, detections


def make_box_row(count):
    return np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(count)])


def score_image(annotations, detections):
    return compute_metrics([annotations], [detections], CLASS_NAMES)


def assert_metrics_equal(actual, expected):
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(80))
def test_coco_metrics_equal_pycocotools(seed):
    case = make_random_case(seed)
    metrics = compute_metrics(*case, CLASS_NAMES, ["coco"])
    assert_metrics_equal(metrics["coco"], compute_pycocotools_metrics(*case, 3))


@pytest.mark.parametrize("seed", range(10))
def test_aitod_bands_equal_pycocotools_with_their_area_ranges(seed):
    annotations, detections = make_random_case(seed)
    annotations = [replace(image, boxes=image.boxes / 4) for image in annotations]
    detections = [replace(image, boxes=image.boxes / 4) for image in detections]
    metrics = compute_metrics(annotations, detections, CLASS_NAMES, ["coco"])["coco"]
    ranges = {"very tiny": [0, 64], "tiny": [64, 256], "small": [256, 1024], "medium": [1024, 1e10]}
    precision = run_pycocotools(annotations, detections, 3, list(ranges.values()))["precision"][..., -1]
    for key, table in (("aitod_AP", precision), ("aitod_AP50", precision[0])):
        bands = dict(zip(ranges, np.moveaxis(table, -1, 0), strict=True))
        expected = {
            name: band[band >= 0].mean() if (band >= 0).any() else None for name, band in bands.items()
        }
        assert metrics[key] == pytest.approx(expected, abs=1e-9)


def test_per_class_precision_recall_and_instances_equal_worked_example():
    annotations = make_annotations(make_box_row(7), [0, 0, 0, 0, 1, 1, 1], crowd=[0] * 6 + [1])
    boxes = [*make_box_row(7)[[0, 1, 2, 4]], [0, 50, 10, 60]]
    metrics = score_image(annotations, make_detections(boxes, [0.9] * 5, [0, 0, 0, 1, 1]))
    assert metrics["coco"]["per_class_instances"] == {"a": 4, "b": 2, "c": 0}
    assert metrics["coco"]["aitod_instances"] == {"very tiny": 0, "tiny": 6, "small": 0, "medium": 0}
    assert metrics["paper"]["per_class_P"] == {"a": 1, "b": 0.5, "c": None}
    assert metrics["paper"]["per_class_R"] == {"a": 0.75, "b": 0.5, "c": None}
    assert (metrics["paper"]["P"], metrics["paper"]["R"]) == (0.75, 0.625)


@pytest.mark.parametrize("seed", range(20))
def test_visdrone_metrics_equal_reference_loops(seed):
    case = make_random_case(seed)
    metrics = compute_metrics(*case, CLASS_NAMES, ["visdrone"])
    assert_metrics_equal(metrics["visdrone"], compute_reference_visdrone_metrics(*case, 3))


@pytest.mark.parametrize(
    ("results", "object_count", "paper_ap", "visdrone_ap"),
    [
        ("TT", 2, 0.995, 1),
        ("T", 2, 0.75, 0.5),
        ("TFT", 4, 0.581667, 0.416667),
        ("FTTF", 3, 0.527483, 0.444444),
    ],
)
def test_ap_of_true_and_false_positives_equals_worked_examples(results, object_count, paper_ap, visdrone_ap):
    object_boxes = make_box_row(object_count)
    unmatched = iter(object_boxes)
    boxes = [next(unmatched) if result == "T" else [0, 50, 10, 60] for result in results]
    detections = make_detections(boxes, np.linspace(0.9, 0.5, len(boxes)))
    metrics = score_image(make_annotations(object_boxes), detections)
    assert metrics["paper"]["AP"] == pytest.approx(paper_ap, abs=1e-6)
    assert metrics["visdrone"]["AP"] == pytest.approx(visdrone_ap, abs=1e-6)


def test_only_paper_protocol_does_not_match_second_best_object():
    annotations = make_annotations([[0, 0, 100, 10], [30, 0, 130, 10]])
    metrics = score_image(annotations, make_detections([[0, 0, 60, 10], [10, 0, 110, 10]], [0.9, 0.8]))
    assert metrics["coco"]["AP50"] == metrics["visdrone"]["AP50"] == 1
    assert metrics["paper"]["AP50"] == pytest.approx(0.6225)  # precision 1 up to recall 0.5, then 0.5 to 0
    assert metrics["paper"]["R"] == 0.5


def test_only_visdrone_protocol_drops_detections_in_ignored_regions():
    annotations = make_annotations([[0, 0, 10, 10]], regions=[[100, 100, 200, 200]])
    metrics = score_image(annotations, make_detections([[120, 120, 140, 140], [0, 0, 10, 10]], [0.9, 0.8]))
    assert (metrics["coco"]["AP"], metrics["visdrone"]["AP"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("second_region", "expected_ap"), [([170, 100, 200, 200], 1), ([105, 100, 135, 200], 0.5)]
)
def test_visdrone_protocol_uses_union_of_ignored_regions(second_region, expected_ap):
    """Each region covers 30% of the false positive: together 60% if disjoint, and 35% if overlapping."""
    annotations = make_annotations([[0, 0, 10, 10]], regions=[[100, 100, 130, 200], second_region])
    metrics = score_image(annotations, make_detections([[100, 100, 200, 200], [0, 0, 10, 10]], [0.9, 0.8]))
    assert metrics["visdrone"]["AP"] == expected_ap


def test_only_coco_protocol_ignores_detection_of_negative_area():
    detections = make_detections([[0, 10, 10, 0], [0, 0, 10, 10]], [0.9, 0.8])
    metrics = score_image(make_annotations([[0, 0, 10, 10]]), detections)
    assert [metrics[name]["AP"] for name in ("coco", "visdrone", "paper")] == pytest.approx([1, 0.5, 0.4975])


def test_ap_is_zero_without_detections_and_none_without_objects():
    metrics = score_image(make_annotations(make_box_row(2)), make_detections([], []))
    assert [values["AP"] for values in metrics.values()] == [0, 0, 0]
    for name in ("coco", "paper"):
        assert metrics[name]["per_class_AP"] == {"a": 0, "b": None, "c": None}
    assert metrics["coco"]["APl"] is None


def test_detection_limits_apply_and_report_lost_recall():
    annotations = make_annotations(make_box_row(625), size=(13000, 20))
    detections = make_detections(make_box_row(625), np.linspace(0.9, 0.1, 625))
    metrics = score_image(annotations, detections)
    assert metrics["coco"]["AR500"] == metrics["visdrone"]["AR500"] == pytest.approx(0.8)
    assert [values["recall_lost_to_cap"] for values in metrics.values()] == [0.2, 0.2, 0.52]


def test_coco_detection_limit_equals_pycocotools():
    # The objects match the detections of ranks 491 to 510, so half of them are beyond the limit.
    annotations = make_annotations(make_box_row(625)[490:510], size=(13000, 20))
    detections = make_detections(make_box_row(625), np.linspace(0.9, 0.1, 625))
    metrics = score_image(annotations, detections)
    assert_metrics_equal(metrics["coco"], compute_pycocotools_metrics([annotations], [detections], 3))
    assert metrics["coco"]["AR500"] == 0.5


def test_unscored_category_counts_only_toward_visdrone_limit():
    detections = make_detections([[0, 0, 10, 10]] * 2, [0.9, 0.8], [-1, 0])
    metrics = score_image(make_annotations([[0, 0, 10, 10]]), detections)
    assert (metrics["coco"]["AR1"], metrics["visdrone"]["AR1"], metrics["visdrone"]["AP"]) == (1, 0, 1)


def test_ap_is_independent_of_detection_order():
    annotations, detections = make_random_case(0)
    reversed_detections = [
        replace(image, boxes=image.boxes[::-1], scores=image.scores[::-1], labels=image.labels[::-1])
        for image in detections
    ]
    expected = compute_metrics(annotations, detections, CLASS_NAMES)
    actual = compute_metrics(annotations, reversed_detections, CLASS_NAMES)
    assert [values["AP"] for values in actual.values()] == [values["AP"] for values in expected.values()]


def test_compute_metrics_with_unequal_image_counts_raises():
    with pytest.raises(ValueError, match="`annotations` has 1 images, but `detections` 0"):
        compute_metrics([make_annotations([])], [], CLASS_NAMES)
